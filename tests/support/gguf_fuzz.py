"""What the GGUF fuzzers drive. Any exception but `DFlashError` is a fault of ours."""

import contextlib
import copy
import json
import random

from dflash_gguf.formats.draft.dialects import DIALECTS
from dflash_gguf.formats.draft.inventory import tensor_shapes
from dflash_gguf.formats.errors import DFlashError
from dflash_gguf.formats.gguf.entries import STRUCT_CODES, Array, Entry, ValueType
from dflash_gguf.formats.gguf.header import parse_header
from dflash_gguf.formats.target.file import read_target
from dflash_gguf.validate import check_draft, require_runnable
from dflash_gguf.validate.kinds import DFlashDraft
from dflash_gguf.validate.summary import summarise

from .gguf_edit import Gguf, Tensor, draft_gguf
from .sound import open_draft
from .targets import write_target

_FEATURES = (
    "lilicorr",
    "gemma4",
    "sliding_and_full",
    "yarn_attention_factor",
    "dflash2",
    "dspark_reduced",
    "dspark_rnn_confidence",
    "laguna",
    "biases",
)
_RARE_KEYS = (
    "split.count",
    "general.alignment",
    "dflash_gguf.layer_windows",
    "dflash_gguf.exact.rope.freq_base",
    "dflash_gguf.sliding_rope_scaling.type",
    ".nextn_predict_layers",
    ".expert_group_count",
    ".attention.key_length_swa",
    ".attention.rope_pattern",
    ".attention.shared_kv_layers",
    ".rope.freq_base_swa",
    ".rope.dimension_sections",
    ".embedding_scale",
)
_INTEGERS = (0, 1, 2, 3, 32, 64, 511, 512, 513, 1 << 20, 2**31 - 1, 2**32 - 1, 2**64 - 1)
_FLOATS = (0.0, -1.0, 1.0, 1e-45, 0.5, 3.4e38, float("inf"), float("nan"))
_TEXTS = ("", "yarn", "dflash", "dflash-draft", "gemma4-dflash-draft", "gemma4", "\udcff{x}\x1b:z")


def parse_bytes(data, path):
    with contextlib.suppress(DFlashError):
        header = parse_header(lambda at, size: data[at : at + size], len(data), path)
        list(header.layout_faults())
        for key, entry in header.entries.items():
            if isinstance(entry.value, Array):
                assert len(entry.value.items) == len(entry.value)
                assert entry.encode(key) in data


class _Choices:
    """Picks by the next of the given bytes, so that a fuzzer steers every choice."""

    def __init__(self, data):
        self.bytes = list(reversed(data))

    def of(self, options):
        options = list(options)
        return options[self.bytes.pop() % len(options) if self.bytes else 0]

    def scalar(self, kind):
        if kind == ValueType.STRING:
            return self.of(_TEXTS)
        code = STRUCT_CODES[kind]
        if code in "fd":
            return self.of(_FLOATS)
        bits = {"?": 1, "b": 8, "h": 16, "i": 32, "q": 64}[code.lower()]
        value = self.of(_INTEGERS) % (1 << bits)
        return value - (1 << bits) if code in "bhiq" and value >> (bits - 1) else value


class PairFuzzer:
    """Edits the keys and tensors of sound pairs, so that inputs get past the parser."""

    def __init__(self, folder):
        self.draft, self.target = folder / "draft.gguf", folder / "target.gguf"
        self.targets = [
            Gguf.read(write_target(self.target, name)) for name in ("qwen35", "gemma4", "qwen3moe")
        ]
        self.drafts = [draft_gguf(self.target, f, d) for f in _FEATURES for d in DIALECTS]

    def run(self, data):
        pick = _Choices(data)
        draft, target = (
            Gguf(dict(file.entries), {n: copy.copy(t) for n, t in file.tensors.items()})
            for file in (pick.of(self.drafts), pick.of(self.targets))
        )
        while pick.bytes:
            _edit(pick.of([draft, draft, target]), pick)
        draft.write(self.draft)
        target.write(self.target)
        with contextlib.suppress(DFlashError):
            json.dumps(summarise(self.draft, lambda _: None), allow_nan=False)
        with contextlib.suppress(DFlashError):
            report = check_draft(self.draft, self.target, engine="lucebox")
            json.dumps(report.to_dict(), allow_nan=False)
        with contextlib.suppress(DFlashError):
            opened, base = open_draft(self.draft), read_target(self.target)
            require_runnable(DFlashDraft(opened), base)
            assert opened.tensors.keys() == tensor_shapes(opened.spec).keys()
            assert all(-1 <= layer < base.layer_count for layer in opened.spec.target_layer_ids)
            assert opened.spec.mask_token_id < base.embedding.shape[0]


def _edit(file, pick):
    architecture = getattr(file.entries.get("general.architecture"), "value", "")
    rare = [f"{architecture}{key}" if key[0] == "." else key for key in _RARE_KEYS]
    action = pick.of(["value", "value", "type", "drop key", "shape", "tensor type", "drop", "add"])
    if action in ("value", "type", "drop key"):
        key = pick.of([*file.entries, *rare])
        old = file.entries.pop(key, None)
        if action == "value" and old:
            listed = isinstance(old.value, Array)
            kind = old.value.item_type if listed else old.type
        else:
            kind, listed = pick.of([*STRUCT_CODES, ValueType.STRING]), pick.of([False, True])
        if action != "drop key":
            values = [pick.scalar(kind) for _ in range(pick.of([2, 4, 0, 1]) if listed else 1)]
            file.entries[key] = Entry.of(kind, values if listed else values[0])
    elif action == "add" or not file.tensors:
        names = pick.of(DIALECTS.values()).names.values()
        name = pick.of([*names, "output_extra.weight", "enc.aux_norm.weight", "fc.scale"]).format(
            pick.of([0, 1, 9, "{}"])
        )
        file.tensor(name, pick.of([(64,), (1, 64), (512, 64), (1,)]))
    elif action == "drop":
        del file.tensors[pick.of(file.tensors)]
    elif action == "tensor type":
        file.change(pick.of(file.tensors), type=pick.of(range(45)))
    else:
        shape = tuple(pick.of(_INTEGERS) for _ in range(pick.of([2, 1, 3, 0])))
        size = 4
        for length in shape:
            size *= length
        data = random.Random(0).randbytes(min(size, 1 << 18))
        file.tensors[pick.of(file.tensors)] = Tensor(shape, 0, data)
