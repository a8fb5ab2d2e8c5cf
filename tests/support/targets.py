"""Tiny targets with seeded weights, which libllama loads and decodes.

Greedy text is printable ASCII that depends on the whole context and never ends by itself.
"""

from pathlib import Path

import gguf
import numpy as np

from .tokenizer import add_tokenizer, is_text

F32 = gguf.GGMLQuantizationType.F32
Q8_0 = gguf.GGMLQuantizationType.Q8_0

ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen3moe", "qwen35", "qwen3next", "gemma4", "gpt-oss")
HIDDEN, LAYERS, VOCAB, CONTEXT = 64, 4, 512, 2048
WINDOW = 8
ROPE_SECTIONS = (3, 3, 2, 0)

_HYBRID = ("qwen35", "qwen3next")
_MIXTURE = ("qwen3moe", "qwen3next", "gpt-oss")
# A q8_0 cache needs heads of whole blocks.
_HEAD = 32
_EXPERTS = 4
_STATE_KEY_HEADS, _STATE_VALUE_HEADS, _STATE_CONV = 2, 4, 4
_LOGIT_SPREAD = 4.0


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
):
    """Write a target and return its path, which with `splits` is that of the first part.

    Even layers are the recurrent ones of a hybrid, and the sliding ones of gemma4 and gpt-oss.
    """
    if architecture not in ARCHITECTURES or (tied and architecture == "gpt-oss"):
        raise ValueError(f"libllama would not load this {architecture} target")
    model = _Model(architecture, hidden, layers, np.random.default_rng(seed))
    tensors = model.tensors(vocab, tied)
    per_split = -(-len(tensors) // splits) if splits > 1 else 0
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=per_split)
    writer.add_name(f"tiny {architecture}")
    writer.add_context_length(context)
    model.add_hyperparameters(writer)
    add_tokenizer(writer, vocab)
    for name, values in tensors.items():
        exact = values.ndim == 1 or name.endswith(("bias", "gate_inp.weight", "conv1d.weight"))
        stored = F32 if exact else type
        writer.add_tensor(name, gguf.quantize(values.astype(np.float32), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(Path(path))[0]


def target_io(path):
    """The embedding and head of an unsplit target, as float arrays."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    embedding = stored["token_embd.weight"]
    tables = (embedding, stored.get("output.weight", embedding))
    return tuple(np.array(gguf.dequantize(table.data, table.tensor_type)) for table in tables)


class _Model:
    def __init__(self, architecture, hidden, layers, rng):
        self.architecture, self.hidden, self.layers, self.rng = architecture, hidden, layers, rng
        self.ffn = 2 * hidden
        # qwen2 cannot have more query width than hidden width.
        self.heads, self.kv_heads = (hidden // _HEAD, 1) if architecture == "qwen2" else (4, 2)

    def add_hyperparameters(self, writer):
        writer.add_embedding_length(self.hidden)
        writer.add_block_count(self.layers)
        writer.add_feed_forward_length(self.ffn)
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(_HEAD)
        writer.add_value_length(_HEAD)
        writer.add_layer_norm_rms_eps(1e-6)
        writer.add_rope_freq_base(10000.0)
        writer.add_rope_dimension_count(_HEAD // 2 if self.architecture in _HYBRID else _HEAD)
        if self.architecture in _MIXTURE:
            writer.add_expert_count(_EXPERTS)
            writer.add_expert_used_count(2)
            writer.add_expert_feed_forward_length(self.ffn)
        if self.architecture in _HYBRID:
            writer.add_full_attention_interval(2)
            writer.add_ssm_conv_kernel(_STATE_CONV)
            writer.add_ssm_state_size(_HEAD)
            writer.add_ssm_group_count(_STATE_KEY_HEADS)
            writer.add_ssm_time_step_rank(_STATE_VALUE_HEADS)
            writer.add_ssm_inner_size(_STATE_VALUE_HEADS * _HEAD)
        if self.architecture == "qwen35":
            writer.add_rope_dimension_sections(ROPE_SECTIONS)
        if self.architecture in ("gemma4", "gpt-oss"):
            writer.add_sliding_window(WINDOW)
        if self.architecture == "gemma4":
            writer.add_sliding_window_pattern([i % 2 == 0 for i in range(self.layers)])
            writer.add_embedding_length_per_layer_input(0)
            writer.add_key_length_swa(_HEAD)
            writer.add_value_length_swa(_HEAD)
            writer.add_final_logit_softcapping(30.0)

    def tensors(self, vocab, tied):
        # Short rows in the head keep the other tokens from winning.
        loudness = np.array([[1.0 if is_text(token) else 0.1] for token in range(vocab)])
        head = self.matrix(vocab, self.hidden, gain=_LOGIT_SPREAD) * loudness
        embedding = head if tied else self.matrix(vocab, self.hidden, gain=_LOGIT_SPREAD)
        # Mixed signs keep a tied head from echoing its input.
        signs = self.rng.choice([-1.0, 1.0], self.hidden)
        tensors = {"token_embd.weight": embedding, "output_norm.weight": self.norm() * signs}
        if not tied:
            tensors["output.weight"] = head
        if self.architecture == "gemma4":
            tensors["rope_freqs.weight"] = np.ones(_HEAD // 2)
        for i in range(self.layers):
            recurrent = self.architecture in _HYBRID and i % 2 == 0
            mixer = self.delta_net() if recurrent else self.attention()
            for name, values in (self.norms() | mixer | self.feed_forward()).items():
                whole = name == "ssm_a" or name.endswith(".bias")
                tensors[f"blk.{i}.{name}" + ("" if whole else ".weight")] = values
        return tensors

    def matrix(self, *shape, gain=1.0):
        return self.rng.normal(0, gain / np.sqrt(shape[-1]), shape)

    def norm(self, size=None, gain=1.0):
        return gain * self.rng.uniform(0.8, 1.2, size or self.hidden)

    def bias(self, *shape):
        return self.rng.normal(0, 0.02, shape)

    def norms(self):
        second = "post_attention_norm" if self.architecture in (*_HYBRID, "gpt-oss") else "ffn_norm"
        tensors = {"attn_norm": self.norm(), second: self.norm()}
        if self.architecture == "gemma4":
            # Its embeddings are scaled up, so its layers have to be louder too.
            tensors["post_attention_norm"] = self.norm(gain=1.5)
            tensors["post_ffw_norm"] = self.norm(gain=3.0)
        return tensors

    def attention(self):
        queries, keys = self.heads * _HEAD, self.kv_heads * _HEAD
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
        elif self.architecture != "llama":
            # gemma4 does not scale its scores.
            gain = 2.0 / np.sqrt(_HEAD) if self.architecture == "gemma4" else 2.0
            tensors |= {"attn_q_norm": self.norm(_HEAD, gain), "attn_k_norm": self.norm(_HEAD)}
        if self.architecture == "gpt-oss":
            tensors["attn_output.bias"] = self.bias(self.hidden)
            tensors["attn_sinks"] = self.rng.normal(size=self.heads)
        return tensors

    def delta_net(self):
        heads = _STATE_VALUE_HEADS
        values = heads * _HEAD
        channels = 2 * _STATE_KEY_HEADS * _HEAD + values
        tensors = {
            "attn_qkv": self.matrix(channels, self.hidden),
            "attn_gate": self.matrix(values, self.hidden),
            "ssm_conv1d": self.matrix(channels, _STATE_CONV),
            "ssm_dt.bias": self.bias(heads),
            # Slow decay, so that a wrong state still shows many tokens later.
            "ssm_a": -np.geomspace(0.005, 0.1, heads),
            "ssm_norm": self.norm(_HEAD),
            "ssm_out": self.matrix(self.hidden, values, gain=0.5),
        }
        if self.architecture == "qwen3next":
            return tensors | {"ssm_ba": self.matrix(2 * heads, self.hidden)}
        return tensors | {x: self.matrix(heads, self.hidden) for x in ("ssm_alpha", "ssm_beta")}

    def feed_forward(self):
        if self.architecture not in _MIXTURE:
            return self.gated("")
        experts = self.gated("_exps", _EXPERTS)
        experts["ffn_gate_inp"] = self.matrix(_EXPERTS, self.hidden, gain=2.0)
        if self.architecture == "gpt-oss":
            return experts | {f"{x}.bias": self.bias(*w.shape[:-1]) for x, w in experts.items()}
        if self.architecture == "qwen3next":
            return experts | self.gated("_shexp") | {"ffn_gate_inp_shexp": self.matrix(self.hidden)}
        return experts

    def gated(self, suffix, *experts):
        return {
            f"ffn_gate{suffix}": self.matrix(*experts, self.ffn, self.hidden),
            f"ffn_up{suffix}": self.matrix(*experts, self.ffn, self.hidden),
            f"ffn_down{suffix}": self.matrix(*experts, self.hidden, self.ffn, gain=0.5),
        }
