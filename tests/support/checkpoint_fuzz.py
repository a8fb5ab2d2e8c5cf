"""What the checkpoint fuzzers run. Only `DFlashError` may come of any input."""

import json
import math
import warnings
from contextlib import suppress

import numpy as np
from safetensors.numpy import save, save_file

from dflash_gguf.convert import convert_model
from dflash_gguf.convert.conversion import WRITABLE_DIALECTS
from dflash_gguf.formats.checkpoint.weight_files import read_weight_file
from dflash_gguf.formats.errors import DFlashError
from dflash_gguf.formats.target.file import read_target
from dflash_gguf.formats.text import decode_text, parse_json

from .drafts import FEATURES, checkpoint_tensors, draft_weights, write_checkpoint
from .sound import open_draft
from .targets import write_target

JSON_SEED = b'{"a": [1, 2.5e3, null,], /* b */ "c": {"d": "\\u00e9"}, // e\r\n}'
WEIGHTS_SEED = save({"fc.weight": np.ones((2, 2), np.float32), "d2t": np.ones(1, np.int64)})

_VALUES = [
    *(None, True, False, 0, 1, 2, 3, -1, 32, 511, 512, 4096, 2**31 - 1, 2**31, 10**400),
    *(0.5, 1e-30, 1e30, 1e-320, math.nan, math.inf),
    *("", "yarn", "llama3", "linear", "dspark", "rnn", "Sequence", "a b", "\ud800", "\0", "../x"),
    *([], [0], [1, 1], [-1], [511, 2**31 - 1], [None], [[]], [{}], ["sliding_attention"] * 2),
    *({}, {"type": "yarn"}, {"type": "Metaspace"}, {"sliding_attention": 1}, {"content": []}),
]
_SHAPES = [(), (0,), (1,), (64,), (0, 64), (1, 64), (512, 64), (64, 64, 1), (160,), (512,)]
_RARE_KEYS = """use_swa swa_window_size causal rope_is_neox_style has_embed_tokens mscale factor
    mscale_all_dim sliding_windows dspark_markov_rank v_head_dim quantization_config byte_fallback
    backbone_rotary_base max_window_layers sliding_window_non_causal add_bos_token single
    spec_config attention_config dspark_config swa_rope_parameters rope_dim use_gemma_norm use_rope
    num_anchors target_num_hidden_layers speculators_config confidence_head_bias eos_token_id"""


def run_json(data):
    with suppress(DFlashError):
        assert "\0" not in decode_text(data, "input")
    with suppress(DFlashError):
        assert isinstance(parse_json(data, "input"), dict)


def run_weights(data, folder):
    """Pickles are left out: reading them is torch's work."""
    if data[:1] not in (b"P", b"\x80"):
        (path := folder / "input.safetensors").write_bytes(data)
        with suppress(DFlashError):
            for weight in read_weight_file(path):
                if weight.shape and all(weight.shape):
                    assert weight.read(0, weight.shape[0]).nbytes < len(data)


class _Choices:
    """Bytes as a run of decisions, so that a fuzzer can steer them."""

    def __init__(self, data):
        self._bytes = iter(data)
        self.edits = min(len(data) // 3, 6)

    def pick(self, options):
        options = list(options)
        return options[next(self._bytes, 0) % len(options)]

    def edit(self, document, keys):
        """Set or drop a key in one of the objects of `document`."""
        scope = self.pick(_objects(document))
        key = self.pick([*list(scope)[:40], *self.pick([[], keys])] or keys)
        scope[key] = json.loads(json.dumps(self.pick(_VALUES)))
        if scope[key] is None and self.pick([True, False]):
            del scope[key]


def _objects(value):
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for child in value[:40] if isinstance(value, list) else ():
        yield from _objects(child)


def _convert(source, target, out, **options):
    """The output, or None after a clean refusal."""
    out.unlink(missing_ok=True)
    with suppress(DFlashError), warnings.catch_warnings(action="error", category=RuntimeWarning):
        warnings.simplefilter("ignore", UserWarning)
        return convert_model(source, target, out, **options)
    assert list(out.parent.glob(f"*{out.name}*")) == []
    return None


class DraftFuzzer:
    """Converts a generated checkpoint with some keys or tensors changed."""

    def __init__(self, folder):
        self.folder, self.target = folder, write_target(folder / "target.gguf")
        used = {key for case in FEATURES.values() for s in _objects(case.config) for key in s}
        self.keys = sorted(used | set(_RARE_KEYS.split()))
        self.sources = {name: write_checkpoint(folder / name, name) for name in FEATURES}
        self.tensors = {
            name: checkpoint_tensors(case.spec, draft_weights(case.spec))
            for name, case in FEATURES.items()
        }

    def run(self, data):
        choices = _Choices(data)
        name, dialect = choices.pick(FEATURES), choices.pick(WRITABLE_DIALECTS)
        config, tensors = json.loads(json.dumps(FEATURES[name].config)), dict(self.tensors[name])
        for _ in range(choices.edits):
            if choices.pick(range(4)):
                choices.edit(config, self.keys)
            else:
                key = choices.pick([*tensors, "d2t", "lm_head.weight", "embed_tokens.weight"])
                tensors[key] = np.ones(choices.pick(_SHAPES), choices.pick(["f4", "f2", "i8"]))
        source = self.sources[name]
        (source / "config.json").write_text(json.dumps(config))
        save_file(tensors, source / "model.safetensors")
        out = self.folder / "out.gguf"
        if _convert(source, self.target, out, dialect=dialect, allow_unsupported=True):
            assert open_draft(out).dialect == dialect


class TargetFuzzer:
    """Converts the target checkpoints in `folders` with some keys of their JSON files changed."""

    def __init__(self, folders):
        names = ("config.json", "tokenizer.json", "tokenizer_config.json")
        self.texts = {f: {name: (f / name).read_text() for name in names} for f in folders}

    def run(self, data):
        choices = _Choices(data)
        folder = choices.pick(self.texts)
        documents = {name: json.loads(text) for name, text in self.texts[folder].items()}
        for _ in range(choices.edits):
            choices.edit(choices.pick(documents.values()), _RARE_KEYS.split())
        for name, document in documents.items():
            (folder / name).write_text(json.dumps(document))
        if out := _convert(folder, None, folder / "out.gguf"):
            assert read_target(out).architecture in ("llama", "qwen3")


def target_fuzzer(folder):
    from .causal_lms import write_causal_lm

    kinds = {"sentencepiece": "Llama", "llama-bpe": "Llama", "qwen2": "Qwen3"}
    for tokenizer, family in kinds.items():
        write_causal_lm(folder / tokenizer, family, tokenizer, num_hidden_layers=1)
    return TargetFuzzer([folder / tokenizer for tokenizer in kinds])
