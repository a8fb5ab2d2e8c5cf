"""Tiny targets with seeded weights, which libllama loads and decodes.

Greedy text is printable ASCII that depends on the whole context and never ends by itself.
"""

from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from dflash_gguf.formats.gguf.header import read_header

from .blocks import random_rows
from .tokenizer import add_tokenizer, is_text

F32 = gguf.GGMLQuantizationType.F32
Q8_0 = gguf.GGMLQuantizationType.Q8_0

ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen3moe", "qwen35", "qwen3next", "gemma4", "gpt-oss")
HIDDEN, LAYERS, VOCAB, CONTEXT = 64, 4, 512, 2048
WINDOW = 8
ROPE_SECTIONS = (3, 3, 2, 0)

_HYBRID = ("qwen35", "qwen3next")
_MIXTURE = ("qwen3moe", "qwen3next", "gpt-oss")
_GEMMA = ("gemma4", "gemma4-assistant")
_STATE_CONV = 4
_LOGIT_SPREAD = 4.0
_SPOKEN = 49152


@dataclass(frozen=True)
class Sizes:
    hidden: int
    layers: int
    ffn: int
    heads: int = 4
    kv_heads: int = 2
    # A q8_0 cache needs heads of whole blocks.
    head: int = 32
    window: int = WINDOW
    experts: int = 4
    experts_used: int = 2
    # Of a hybrid.
    attention_every: int = 2
    state: int = 32
    state_key_heads: int = 2
    state_value_heads: int = 4
    rope_sections: tuple = ROPE_SECTIONS
    # Those of an MTP head, after the last layer.
    mtp_layers: int = 0


def write_target(
    path,
    architecture="llama",
    *,
    hidden=HIDDEN,
    layers=LAYERS,
    vocab=VOCAB,
    seed=0,
    tied=False,
    type=F32,
    context=CONTEXT,
    splits=1,
    mtp_layers=0,
):
    """Write a target and return its path, which with `splits` is that of the first part.

    Even layers are the recurrent ones of a hybrid, or the sliding ones where there are any.
    """
    if architecture not in (*ARCHITECTURES, "step35") or (tied and architecture == "gpt-oss"):
        raise ValueError(f"libllama would not load this {architecture} target")
    # qwen2 cannot have more query width than hidden width.
    heads = (hidden // Sizes.head, 1) if architecture == "qwen2" else ()
    model = Model(
        architecture, Sizes(hidden, layers, 2 * hidden, *heads, mtp_layers=mtp_layers), seed
    )
    return model.write(path, vocab, lambda _: type, tied=tied, context=context, splits=splits)


def target_io(path):
    """The embedding and head of an unsplit target, as float arrays."""
    stored = read_header(path).tensors
    embedding = stored["token_embd.weight"]
    tables = (embedding, stored.get("output.weight", embedding))
    return tuple(
        gguf.dequantize(np.fromfile(path, np.uint8, t.nbytes, offset=t.offset), t.type).reshape(
            t.shape
        )
        for t in tables
    )


class Model:
    """An architecture's keys and tensors."""

    def __init__(self, architecture, sizes, seed=0):
        self.architecture, self.sizes, self.hidden = architecture, sizes, sizes.hidden
        self.rng = np.random.default_rng(seed)

    def write(
        self, path, vocab=VOCAB, type_of=lambda _: F32, *, tied=False, context=CONTEXT, splits=1
    ):
        """`type_of` gives each matrix's type from its name."""
        tensors = self.tensors(vocab, tied)
        per_split = -(-len(tensors) // splits) if splits > 1 else 0
        writer = gguf.GGUFWriter(path, self.architecture, split_max_tensors=per_split)
        writer.add_name(f"tiny {self.architecture}")
        writer.add_context_length(context)
        self.add_hyperparameters(writer)
        self.add_tokenizer(writer, vocab)
        for name, values in tensors.items():
            if values.dtype == np.int64:
                writer.add_tensor(name, values)
                continue
            exact = values.ndim == 1 or name.endswith(("bias", "gate_inp.weight", "conv1d.weight"))
            kind = F32 if exact else type_of(name)
            data = self.encode(name, values, kind)
            # As signed bytes, since the writer knows the block sizes of only some types.
            writer.add_tensor(name, data.view(np.int8), values.shape, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(Path(path))[0]

    def add_tokenizer(self, writer, vocab):
        add_tokenizer(writer, vocab)

    def encode(self, name, values, kind):
        return gguf.quantize(values.astype(np.float32), kind)

    def add_hyperparameters(self, writer):
        sizes = self.sizes
        writer.add_embedding_length(self.hidden)
        blocks = sizes.layers + sizes.mtp_layers
        writer.add_block_count(blocks)
        if sizes.mtp_layers:
            writer.add_nextn_predict_layers(sizes.mtp_layers)
        writer.add_feed_forward_length(sizes.ffn)
        writer.add_head_count(sizes.heads)
        writer.add_head_count_kv(sizes.kv_heads)
        writer.add_key_length(sizes.head)
        writer.add_value_length(sizes.head)
        writer.add_layer_norm_rms_eps(1e-6)
        writer.add_rope_freq_base(10000.0)
        writer.add_rope_dimension_count(
            2 * sum(sizes.rope_sections) if self.architecture in _HYBRID else sizes.head
        )
        if self.architecture in _MIXTURE:
            writer.add_expert_count(sizes.experts)
            writer.add_expert_used_count(sizes.experts_used)
            writer.add_expert_feed_forward_length(sizes.ffn)
        if self.architecture in _HYBRID:
            writer.add_full_attention_interval(sizes.attention_every)
            writer.add_ssm_conv_kernel(_STATE_CONV)
            writer.add_ssm_state_size(sizes.state)
            writer.add_ssm_group_count(sizes.state_key_heads)
            writer.add_ssm_time_step_rank(sizes.state_value_heads)
            writer.add_ssm_inner_size(sizes.state_value_heads * sizes.state)
        if self.architecture == "qwen35":
            writer.add_rope_dimension_sections(sizes.rope_sections)
        if self.architecture in (*_GEMMA, "gpt-oss", "step35"):
            writer.add_sliding_window(sizes.window)
        if self.architecture in (*_GEMMA, "step35"):
            writer.add_sliding_window_pattern([i % 2 == 0 for i in range(blocks)])
        if self.architecture == "step35":
            writer.add_expert_feed_forward_length(sizes.ffn)
        if self.architecture in _GEMMA:
            writer.add_embedding_length_per_layer_input(0)
            writer.add_key_length_swa(sizes.head)
            writer.add_value_length_swa(sizes.head)
            writer.add_final_logit_softcapping(30.0)

    def tensors(self, vocab, tied):
        head = self.output_matrix(vocab)
        embedding = head if tied else self.matrix(vocab, self.hidden, gain=_LOGIT_SPREAD)
        # Mixed signs keep a tied head from echoing its input.
        signs = self.rng.choice([-1.0, 1.0], self.hidden)
        tensors = {"token_embd.weight": embedding, "output_norm.weight": self.norm() * signs}
        if not tied:
            tensors["output.weight"] = head
        if self.architecture in _GEMMA:
            tensors["rope_freqs.weight"] = np.ones(self.sizes.head // 2)
        for i in range(self.sizes.layers + self.sizes.mtp_layers):
            if i >= self.sizes.layers:
                mixer = self.attention() | self.mtp_inputs()
            elif self.architecture in _HYBRID and (i + 1) % self.sizes.attention_every:
                mixer = self.delta_net()
            else:
                mixer = self.attention()
            for name, values in (self.norms() | mixer | self.feed_forward()).items():
                whole = name == "ssm_a" or name.endswith(".bias")
                tensors[f"blk.{i}.{name}" + ("" if whole else ".weight")] = values
        return tensors

    def output_matrix(self, vocab):
        # Short rows keep the other tokens from winning.
        loudness = np.array([[1.0 if is_text(token) else 0.1] for token in range(vocab)])
        return self.matrix(vocab, self.hidden, gain=_LOGIT_SPREAD) * loudness

    def matrix(self, *shape, gain=1.0):
        return self.rng.normal(0, gain / np.sqrt(shape[-1]), shape)

    def norm(self, size=None, gain=1.0):
        return gain * self.rng.uniform(0.8, 1.2, size or self.hidden)

    def bias(self, *shape):
        return self.rng.normal(0, 0.02, shape)

    def norms(self):
        second = "post_attention_norm" if self.architecture in (*_HYBRID, "gpt-oss") else "ffn_norm"
        tensors = {"attn_norm": self.norm(), second: self.norm()}
        if self.architecture in _GEMMA:
            # Its embeddings are scaled up, so its layers have to be louder too.
            tensors["post_attention_norm"] = self.norm(gain=1.5)
            tensors["post_ffw_norm"] = self.norm(gain=3.0)
        return tensors

    def attention(self):
        queries, keys = self.sizes.heads * self.sizes.head, self.sizes.kv_heads * self.sizes.head
        # Hybrids pack an output gate beside each query head.
        query_rows = 2 * queries if self.architecture in _HYBRID else queries
        tensors = {
            "attn_q": self.matrix(query_rows, self.hidden, gain=2.0),
            "attn_k": self.matrix(keys, self.hidden),
            "attn_v": self.matrix(keys, self.hidden),
            "attn_output": self.matrix(self.hidden, queries, gain=0.5),
        }
        if self.architecture in ("qwen2", "gpt-oss"):
            tensors |= {f"attn_{x}.bias": self.bias(len(tensors[f"attn_{x}"])) for x in "qkv"}
        elif self.architecture not in ("llama", "eagle3"):
            # gemma4 does not scale its scores.
            gain = 2.0 / np.sqrt(self.sizes.head) if self.architecture in _GEMMA else 2.0
            tensors |= {
                "attn_q_norm": self.norm(self.sizes.head, gain),
                "attn_k_norm": self.norm(self.sizes.head),
            }
        if self.architecture == "gpt-oss":
            tensors["attn_output.bias"] = self.bias(self.hidden)
            tensors["attn_sinks"] = self.rng.normal(size=self.sizes.heads)
        return tensors

    def mtp_inputs(self):
        norms = {f"nextn.{name}": self.norm() for name in ("enorm", "hnorm", "shared_head_norm")}
        return norms | {"nextn.eh_proj": self.matrix(self.hidden, 2 * self.hidden)}

    def delta_net(self):
        heads = self.sizes.state_value_heads
        values = heads * self.sizes.state
        channels = 2 * self.sizes.state_key_heads * self.sizes.state + values
        tensors = {
            "attn_qkv": self.matrix(channels, self.hidden),
            "attn_gate": self.matrix(values, self.hidden),
            "ssm_conv1d": self.matrix(channels, _STATE_CONV),
            "ssm_dt.bias": self.bias(heads),
            # Slow decay, so that a wrong state still shows many tokens later.
            "ssm_a": -np.geomspace(0.005, 0.1, heads),
            "ssm_norm": self.norm(self.sizes.state),
            "ssm_out": self.matrix(self.hidden, values, gain=0.5),
        }
        if self.architecture == "qwen3next":
            return tensors | {"ssm_ba": self.matrix(2 * heads, self.hidden)}
        return tensors | {x: self.matrix(heads, self.hidden) for x in ("ssm_alpha", "ssm_beta")}

    def feed_forward(self):
        if self.architecture not in _MIXTURE:
            return self.gated("")
        experts = self.gated("_exps", self.sizes.experts)
        experts["ffn_gate_inp"] = self.matrix(self.sizes.experts, self.hidden, gain=2.0)
        if self.architecture == "gpt-oss":
            return experts | {f"{x}.bias": self.bias(*w.shape[:-1]) for x, w in experts.items()}
        if self.architecture == "qwen3next":
            return experts | self.gated("_shexp") | {"ffn_gate_inp_shexp": self.matrix(self.hidden)}
        return experts

    def gated(self, suffix, *experts):
        return {
            f"ffn_gate{suffix}": self.matrix(*experts, self.sizes.ffn, self.hidden),
            f"ffn_up{suffix}": self.matrix(*experts, self.sizes.ffn, self.hidden),
            f"ffn_down{suffix}": self.matrix(*experts, self.hidden, self.sizes.ffn, gain=0.5),
        }


class RandomBlocks(Model):
    """Its matrices are random blocks of any type, and quick to make at any size."""

    def matrix(self, *shape, gain=1.0):
        # Only the spread, repeated without taking memory.
        return np.broadcast_to(gain / np.sqrt(shape[-1]), shape)

    def tensors(self, vocab, tied):
        self.head_name = "token_embd.weight" if tied else "output.weight"
        return super().tensors(vocab, tied)

    def output_matrix(self, vocab):
        return self.matrix(vocab, self.hidden, gain=_LOGIT_SPREAD)

    def encode(self, name, values, kind):
        if any(values.strides):
            return super().encode(name, values, kind)
        rows = random_rows(self.rng, kind, values.shape, values.flat[0])
        if name == self.head_name:
            # Like a real model, it mostly says tokens with low ids.
            rows[[not is_text(token) or token >= _SPOKEN for token in range(len(rows))]] = 0
        return rows
