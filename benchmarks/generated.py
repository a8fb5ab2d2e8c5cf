"""Write untrained models of real proportions. They cost what real ones cost, and guess nothing."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import save_file

import dflash_gguf as dg
from dflash_gguf.cython_ext.quantize import recode
from dflash_gguf.formats.spec import DraftSpec, Layer, Rope
from dflash_gguf.formats.target_file import read_target

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.drafts import checkpoint_tensors, draft_weights
from support.tokenizer import add_tokenizer


def write_draft(args: argparse.Namespace) -> None:
    target = read_target(args.target)
    taps = tuple(round(1 + i * (target.layer_count - 4) / 4) for i in range(5))
    spec = DraftSpec(
        target.hidden_size, args.ffn, args.heads, args.kv_heads, args.head_size, target.vocab_size,
        target.context_length, 1e-6, 16, 16, taps, (Layer(),) * args.layers,
        Rope(args.head_size, 1e6),
    )  # fmt: skip
    config = {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "block_size": spec.block_size,
        "dflash_config": {"mask_token_id": spec.mask_token_id, "target_layer_ids": taps},
        "hidden_size": spec.hidden_size,
        "intermediate_size": spec.ffn_size,
        "num_hidden_layers": args.layers,
        "num_attention_heads": spec.head_count,
        "num_key_value_heads": spec.kv_head_count,
        "head_dim": spec.head_size,
        "num_target_layers": target.layer_count,
        "max_position_embeddings": spec.context_length,
        "rope_theta": spec.rope.theta,
        "vocab_size": spec.vocab_size,
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        save_file(checkpoint_tensors(spec, draft_weights(spec)), f"{folder}/model.safetensors")
        dg.convert_model(folder, args.target, args.output, type=args.type)


def write_qwen3_4b(args: argparse.Namespace) -> None:
    """Qwen3-4B's shapes, in the types that Q4_K_M gives them."""
    hidden, ffn, layers, vocab, head = 2560, 9728, 36, 151936, 128
    writer, rng = gguf.GGUFWriter(args.output, "qwen3"), np.random.default_rng(0)
    writer.add_context_length(40960)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(ffn)
    writer.add_block_count(layers)
    writer.add_head_count(32)
    writer.add_head_count_kv(8)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    add_tokenizer(writer, vocab)
    # Quantising four billion weights takes minutes, so matrices draw their blocks from a pool.
    values = rng.normal(0, 0.02, (4096, 256)).astype(np.float32).view(np.uint8)
    pools = {kind: recode(values, Type.F32, kind, 256, 1e4) for kind in (Type.Q4_K, Type.Q6_K)}

    def matrix(name: str, rows: int, columns: int, kind: Type = Type.Q4_K) -> None:
        blocks = pools[kind][rng.integers(4096, size=(rows, columns // 256))]
        writer.add_tensor(f"{name}.weight", blocks.reshape(rows, -1), raw_dtype=kind)

    matrix("token_embd", vocab, hidden, Type.Q6_K)
    writer.add_tensor("output_norm.weight", np.ones(hidden, np.float32))
    for i in range(layers):
        finer = i < layers // 8 or i >= 7 * layers // 8 or (i - layers // 8) % 3 == 2
        for name, size in (("attn", hidden), ("ffn", hidden), ("attn_q", head), ("attn_k", head)):
            writer.add_tensor(f"blk.{i}.{name}_norm.weight", np.ones(size, np.float32))
        matrix(f"blk.{i}.attn_q", 32 * head, hidden)
        matrix(f"blk.{i}.attn_k", 8 * head, hidden)
        matrix(f"blk.{i}.attn_v", 8 * head, hidden, Type.Q6_K if finer else Type.Q4_K)
        matrix(f"blk.{i}.attn_output", hidden, 32 * head)
        matrix(f"blk.{i}.ffn_gate", ffn, hidden)
        matrix(f"blk.{i}.ffn_up", ffn, hidden)
        matrix(f"blk.{i}.ffn_down", hidden, ffn, Type.Q6_K if finer else Type.Q4_K)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = parser.add_subparsers(required=True)
    draft = kinds.add_parser("draft", help="a draft with a block of 16 for TARGET")
    draft.add_argument("target", type=Path)
    draft.add_argument("output", type=Path)
    draft.add_argument("--type", default="q4_k_m")
    for flag, default in (
        ("layers", 5),
        ("ffn", 6144),
        ("heads", 32),
        ("kv-heads", 8),
        ("head-size", 64),
    ):
        draft.add_argument(f"--{flag}", type=int, default=default)
    draft.set_defaults(write=write_draft)
    qwen = kinds.add_parser("qwen3-4b", help="a target of Qwen3-4B's shape")
    qwen.add_argument("output", type=Path)
    qwen.set_defaults(write=write_qwen3_4b)
    args = parser.parse_args()
    args.write(args)


if __name__ == "__main__":
    main()
