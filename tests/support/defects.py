"""A sound tiny pair, and for each rule the changes to it that the rule must catch."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from gguf import GGMLQuantizationType as Type

from dflash_gguf.formats.draft.spec import Layer, Rope

from .drafts import FEATURES
from .gguf_edit import Gguf, draft_gguf
from .targets import write_target

PLAIN = FEATURES["plain"].spec
TOKENS = "tokenizer.ggml.tokens"
MASK = "tokenizer.ggml.mask_token_id"
PATTERN = ".attention.sliding_window_pattern"
WINDOW = ".attention.sliding_window"


def _unchanged(file):
    return file


@dataclass(frozen=True)
class Defect:
    """`draft` and `target` edit a `Gguf`. `says` is part of the finding's message."""

    code: str
    says: str
    draft: Callable = _unchanged
    target: Callable = _unchanged
    spec: object = "plain"
    dialect: str = "llama.cpp"
    kind: Type = Type.F32
    architecture: str = "llama"
    # Bytes to cut from the draft's end.
    cut: int = 0

    def write(self, folder):
        """The paths of the draft and the target."""
        folder.mkdir(exist_ok=True)
        target = write_target(folder / "target.gguf", self.architecture)
        data = self.draft(draft_gguf(target, self.spec, self.dialect, self.kind)).to_bytes()
        (folder / "draft.gguf").write_bytes(data[: len(data) - self.cut])
        return folder / "draft.gguf", self.target(Gguf.read(target)).write(target)

    def __str__(self):
        feature = self.spec if isinstance(self.spec, str) else "custom"
        return f"{self.code} {self.dialect} {feature} {self.says}"


def _poke(name, data):
    return lambda g: g.change(name, data=data + g.tensors[name].data[len(data) :])


def _tokens(edit):
    return lambda g: g.key(TOKENS, edit(list(g.entries[TOKENS].value)))


def _rotate_embedding(g):
    table = g.tensors["token_embd.weight"]
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(64, 64)))[0]
    values = np.frombuffer(table.data, np.float32).reshape(table.shape) @ rotation
    return g.tensor("token_embd.weight", values.astype(np.float32))


def _narrow_heads(g):
    for name in ("q", "k"):
        g.tensor(f"blk.1.attn_{name}_norm.weight", (16,))
    return g.tensor("blk.1.attn_k.weight", (32, 64))


def _d2t(ids):
    return {"draft": lambda g: g.tensor("d2t", ids), "spec": "reduced_vocabulary"}


_UP, _NORM = "blk.1.ffn_up.weight", "blk.1.attn_norm.weight"
_F16_NAN, _F32_INF = np.float16("nan").tobytes(), np.float32("inf").tobytes()
_MIXED = "sliding_and_full"

FILE_DEFECTS = [
    Defect("F001", "cut off", cut=100),
    Defect("F002", "inside blk.1.ffn_gate.weight", lambda g: g.change(_UP, shift=-32)),
    Defect("F003", "multiple of 32", lambda g: g.change(_UP, shift=4)),
    Defect("F003", "ggml expects it at", lambda g: g.change(_UP, data=g.tensors[_UP].data * 2)),
    Defect("F004", "dflash.block_count", lambda g: g.drop(".block_count")),
    Defect("F004", "dflash.target_layers", lambda g: g.drop(".target_layers")),
    Defect("F004", "epsilon", lambda g: g.drop(".attention.layer_norm_rms_epsilon")),
    Defect("F004", "merges", lambda g: g.drop("tokenizer.ggml.merges")),
    Defect("F004", "selector_rank", lambda g: g.drop(".selector_rank"), spec="dflash2"),
    Defect("F004", "features", lambda g: g.drop(".dflash.n_target_features"), dialect="ik"),
    Defect("F005", "INT32, not UINT32", lambda g: g.key(".block_size", 8, "INT32")),
    Defect("F005", "UINT32, not FLOAT32", lambda g: g.key(".rope.freq_base", 1000)),
    Defect("F005", "an array of FLOAT32", lambda g: g.key(".target_layers", [1.0, 3.0])),
    Defect("F006", "block_count is 0", lambda g: g.key(".block_count", 0)),
    Defect("F006", "is 4000000000", lambda g: g.key(".block_count", 4_000_000_000)),
    Defect("F006", "cannot share 3", lambda g: g.key(".attention.head_count_kv", 3)),
    Defect("F006", "top_k is 600", lambda g: g.key(".selector_top_k", 600), spec="dflash2"),
    Defect("F006", "'relu'", lambda g: g.key(".hidden_activation", "relu")),
    Defect(
        "F006", "top_k is 600", lambda g: g.key("lilicorr.candidate_topk", 600), spec="lilicorr"
    ),
    Defect("F007", "10000 is assumed", lambda g: g.drop(".rope.freq_base")),
    Defect("F007", "16 is assumed", lambda g: g.drop(".block_size")),
    *(
        Defect("F007", "block_size", lambda g: g.drop(".block_size"), spec=s)
        for s in ("dflash2", "dspark")
    ),
    Defect("F008", _UP, lambda g: g.drop(_UP)),
    Defect("F008", "attn_v", lambda g: g.drop("blk.0.attn_v.weight")),
    Defect("F008", "attn_sinks", lambda g: g.drop("blk.0.attn_sinks.weight"), spec="sinks"),
    Defect("F009", "stray.weight", lambda g: g.tensor("stray.weight", (4,))),
    Defect("F009", "blk.2.ffn_norm", lambda g: g.tensor("blk.2.ffn_norm.weight", (64,))),
    Defect("F009", "Laguna's", lambda g: g.tensor("blk.0.attn_gate.weight", (4, 64))),
    Defect(
        "F010", "[64, 64], and the keys give [64, 128]", lambda g: g.tensor("fc.weight", (64, 64))
    ),
    Defect("F011", "F16, not F32", lambda g: g.tensor(_NORM, (64,), Type.F16)),
    Defect("F011", "I32", lambda g: g.change(_UP, type=Type.I32)),
    Defect("F011", "not I64", **_d2t((160,))),
    Defect("F012", "(F32) holds 1 NaN or Inf", _poke(_UP, _F32_INF)),
    Defect("F012", "(F16) holds 1 NaN", _poke(_UP, _F16_NAN), kind=Type.F16),
    Defect("F012", "(Q8_0) holds 32 NaN", _poke(_UP, _F16_NAN), kind=Type.Q8_0),
    Defect("F013", _NORM, _poke(_NORM, bytes(256))),
    Defect("F013", "(Q4_0)", _poke(_UP, bytes(96 * 2 * 18)), kind=Type.Q4_0),
    Defect("F014", "from 400 to 559", **_d2t(np.arange(400, 560))),
    Defect("F014", "from -1", **_d2t(np.arange(-1, 159))),
    Defect("F014", "offsets", **_d2t(np.arange(160) // 2)),
    Defect("F014", "no head", lambda g: g.drop("output.weight"), spec="reduced_vocabulary"),
    Defect("F015", "pattern is missing", lambda g: g.drop(PATTERN), spec=_MIXED),
    Defect("F016", "window is missing", lambda g: g.drop(WINDOW), spec=_MIXED),
    Defect("F017", "missing", lambda g: g.drop(MASK)),
    Defect("F017", "is 512, and there are 512", lambda g: g.key(MASK, 512)),
    Defect("F018", "give 128", lambda g: g.key(".dflash.n_target_features", 64), dialect="ik"),
    Defect("F018", "give 2", lambda g: g.key(".dflash.n_target_layers", 5), dialect="lucebox"),
    Defect("F019", "per-tensor scales", lambda g: g.tensor("fc.scale", (2,)), dialect="ik"),
    Defect("F019", "'gemma9' backbone", lambda g: g.key(".decoder_arch", "gemma9")),
    Defect("F019", "type 144", lambda g: g.change(_UP, type=144), dialect="ik"),
    Defect("F020", "not stated", lambda g: g.drop(".dflash.n_target_layers"), dialect="buun"),
]

_CONTRACT = [
    Defect(
        "C001",
        "layer 1 has head count 2, layer 0 has 4",
        lambda g: g.key(".attention.head_count", [4, 2]),
    ),
    Defect(
        "C001",
        "layer 1 has KV head count 1, layer 0 has 2",
        lambda g: g.key(".attention.head_count_kv", [2, 1]),
    ),
    Defect(
        "C001",
        "layer 1 has K head size 16, layer 0 has 32",
        lambda g: g.key(".attention.key_length", [32, 16]),
    ),
    Defect(
        "C001", "V head size 16 and K head size 32", lambda g: g.key(".attention.value_length", 16)
    ),
    Defect(
        "C001",
        "layer 0 (sliding) has head size 16, not 32",
        lambda g: g.key(".attention.key_length_swa", 16),
        spec=_MIXED,
    ),
    Defect(
        "C001",
        "layer 1 has head count 2, not 4",
        lambda g: g.tensor("blk.1.attn_q.weight", (64, 64)),
    ),
    Defect(
        "C001",
        "layer 1 has KV head count 4, not 2",
        lambda g: g.tensor("blk.1.attn_v.weight", (128, 64)),
    ),
    Defect("C001", "layer 1 has K head size 16, not 32: blk.1.attn_k.weight", _narrow_heads),
    Defect(
        "C002",
        "layer 1 has RoPE base 1000, layer 0 has 50",
        lambda g: g.key(".rope.freq_base_swa", 50.0),
        spec=_MIXED,
    ),
    Defect(
        "C002",
        "layer 1 has RoPE dimension 32, layer 0 has 16",
        lambda g: g.key(".rope.dimension_count_swa", 16),
        spec=_MIXED,
    ),
    Defect(
        "C002",
        "layer 1 has RoPE scale 2, layer 0 has 1",
        spec=replace(PLAIN, layers=(Layer(), Layer(6, True)), sliding_rope=Rope(32, 1000.0, 2.0)),
    ),
    Defect(
        "C002",
        "layer 1 has RoPE base 7, layer 0 has 5",
        lambda g: g.key(".rope.freq_base", [5.0, 7.0]),
    ),
    Defect("C003", "layer 1 has no attention norm", lambda g: g.drop(_NORM)),
    Defect(
        "C003",
        "layer 0 has no K norm",
        lambda g: g.drop("blk.0.attn_q_norm.weight", "blk.0.attn_k_norm.weight"),
    ),
    Defect(
        "C004",
        "layer 1 has its Q norm of shape [32] and its K norm absent",
        lambda g: g.drop("blk.1.attn_k_norm.weight"),
    ),
    Defect("C004", "Q norm of shape [128]", lambda g: g.tensor("blk.1.attn_q_norm.weight", (128,))),
    Defect("C005", "layer 1", lambda g: g.tensor("blk.1.attn_q_norm.bias", (32,))),
    Defect("C006", "layer 0", lambda g: g.tensor("blk.0.attn_qkv.bias", (256,))),
    Defect(
        "C007", "layer 1 has no o bias", lambda g: g.drop("blk.1.attn_output.bias"), spec="biases"
    ),
]
CONTRACT_DEFECTS = [
    replace(defect, dialect=dialect)
    for defect in _CONTRACT
    for dialect in ("llama.cpp", "ik", "buun", "lucebox")
]

PAIR_DEFECTS = [
    Defect("P001", "32 wide and the target 64", spec=replace(PLAIN, hidden_size=32)),
    Defect("P002", "500 tokens and the target 512", _tokens(lambda t: t[:500])),
    Defect("P003", "'llama'", lambda g: g.key("tokenizer.ggml.model", "llama")),
    Defect("P004", "token 511 is 'odd' in the draft", _tokens(lambda t: [*t[:-1], "odd"])),
    Defect(
        "P005",
        "layer 4 is captured, and the target has 4",
        lambda g: g.key(".target_layers", [1, 5], "INT32"),
    ),
    Defect("P005", "-2 is below -1", lambda g: g.key(".target_layers", [-1, 2], "INT32")),
    Defect("P006", "layer 2", spec=replace(PLAIN, target_layer_ids=(2, 2))),
    Defect("P007", "layer 3", spec="last_layer"),
    Defect("P008", "qwen2", architecture="qwen2"),
    Defect(
        "P009",
        "[500, 64], and the target needs [512, 64]",
        lambda g: g.tensor("output.weight", (500, 64)),
    ),
    Defect("P009", "embedding", lambda g: g.tensor("token_embd.weight", (512, 32))),
    Defect(
        "P011",
        "512 tokens",
        spec=replace(PLAIN, vocab_size=0, mask_token_id=600),
        dialect="lucebox",
    ),
    Defect("P012", "the target's 7", target=lambda g: g.key(MASK, 7)),
    Defect("P013", "[3, 3, 2, 0]", architecture="qwen35"),
    Defect("P014", "by 8, the draft by 1", architecture="gemma4"),
    Defect("P015", "embedding weights", target=_rotate_embedding),
    Defect("P015", "sizes or tokens", target=lambda g: g.key(".block_count", 5)),
    Defect("P018", "'qwen2'", lambda g: g.key("tokenizer.ggml.pre", "qwen2")),
    Defect("P023", "layer -1", lambda g: g.key(".target_layers", [0, 2], "INT32")),
]
DEFECTS = [*FILE_DEFECTS, *CONTRACT_DEFECTS, *PAIR_DEFECTS]
