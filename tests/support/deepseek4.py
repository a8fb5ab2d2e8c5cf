"""A tiny DeepSeek V4. Its cache gives each sequence its own cells, and copies no part of one."""

from .targets import HIDDEN, Model, Sizes

_HEAD, _INDEXER, _RANK, _STREAMS, _RATIOS = 64, 128, 32, 4, [0, 4, 128]


def write_deepseek4(path):
    sizes = Sizes(HIDDEN, len(_RATIOS), HIDDEN, heads=2, kv_heads=1, head=_HEAD, experts=2)
    return _DeepSeek4("deepseek4", sizes).write(path)


class _DeepSeek4(Model):
    def add_hyperparameters(self, writer):
        super().add_hyperparameters(writer)
        keys = {
            "attention.q_lora_rank": _RANK,
            "attention.sliding_window": self.sizes.window,
            "attention.indexer.head_count": 2,
            "attention.indexer.key_length": _INDEXER,
            "attention.indexer.top_k": 512,
            "attention.output_group_count": 1,
            "attention.output_lora_rank": _RANK,
            "attention.compress_rope_freq_base": 1e5,
            "attention.compress_ratios": _RATIOS,
            "expert_count": 2,
            "expert_used_count": 2,
            "expert_shared_count": 1,
            "expert_feed_forward_length": self.sizes.ffn,
            "expert_weights_scale": 1.0,
            "expert_weights_norm": True,
            "expert_gating_func": 4,
            "swiglu_clamp_exp": 10.0,
            "hyper_connection.count": _STREAMS,
            "hyper_connection.sinkhorn_iterations": 2,
            "hyper_connection.epsilon": 1e-6,
            "hash_layer_count": 0,
        }
        adders = {int: "uint32", float: "float32", bool: "bool", list: "array"}
        for key, value in keys.items():
            getattr(writer, f"add_{adders[type(value)]}")(f"deepseek4.{key}", value)

    def tensors(self, vocab, tied):
        tensors = {
            "token_embd": self.matrix(vocab, HIDDEN, gain=4),
            "output_norm": self.norm(),
            "output": self.output_matrix(vocab),
            **self.mixer("output_hc", _STREAMS, 1),
        }
        for i, ratio in enumerate(_RATIOS):
            tensors |= {f"blk.{i}.{name}": values for name, values in self.layer(ratio).items()}
        return {name + ".weight" * (".bias" not in name): x for name, x in tensors.items()}

    def layer(self, ratio):
        tensors = {
            "attn_sinks": self.bias(2),
            "attn_q_a": self.matrix(_RANK, HIDDEN),
            "attn_q_a_norm": self.norm(_RANK),
            "attn_q_b": self.matrix(2 * _HEAD, _RANK, gain=2),
            "attn_kv": self.matrix(_HEAD, HIDDEN),
            "attn_kv_a_norm": self.norm(_HEAD),
            "attn_output_a": self.matrix(_RANK, 2 * _HEAD),
            "attn_output_b": self.matrix(HIDDEN, _RANK),
            "ffn_gate_inp": self.matrix(2, HIDDEN),
            "exp_probs_b.bias": self.bias(2),
        }
        tensors |= self.norms() | self.gated("_exps", 2) | self.gated("_shexp")
        for name in ("hc_attn", "hc_ffn"):
            tensors |= self.mixer(name, (2 + _STREAMS) * _STREAMS, 3)
        if ratio:
            tensors |= self.compressor("attn_compressor", ratio, _HEAD)
        if ratio == 4:
            tensors |= self.compressor("indexer_compressor", ratio, _INDEXER)
            tensors["indexer.proj"] = self.matrix(2, HIDDEN)
            tensors["indexer.attn_q_b"] = self.matrix(2 * _INDEXER, _RANK)
        return tensors

    def mixer(self, name, rows, scales):
        return {
            f"{name}_fn": self.matrix(rows, _STREAMS * HIDDEN),
            f"{name}_base": self.bias(rows),
            f"{name}_scale": self.norm(scales),
        }

    def compressor(self, name, ratio, head):
        width = head * (2 if ratio == 4 else 1)
        tensors = {f"{name}_{x}": self.matrix(width, HIDDEN) for x in ("kv", "gate")}
        return tensors | {f"{name}_ape": self.bias(ratio, width), f"{name}_norm": self.norm(head)}
