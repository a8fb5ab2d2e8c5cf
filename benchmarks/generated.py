"""Write untrained models of real proportions. They cost what real ones cost, and guess nothing."""

import argparse
import json
import re
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from gguf import GGMLQuantizationType as Type
from safetensors.numpy import save_file

import dflash_gguf as dg
from dflash_gguf.formats.draft.spec import DraftSpec, Layer, Rope
from dflash_gguf.formats.target.file import read_target

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.blocks import WEIGHT_TYPES
from support.drafts import checkpoint_tensors, draft_weights
from support.targets import RandomBlocks, Sizes

VOCAB = 49152


@dataclass(frozen=True)
class Shape:
    """A real model's layers, a few of them. A matrix takes the type of the first of `types` whose
    pattern is in its name."""

    architecture: str
    sizes: Sizes
    types: dict[str, Type]
    vocab: int = VOCAB
    tied: bool = False

    def write(self, path: Path) -> None:
        def type_of(name: str) -> Type:
            return next(kind for pattern, kind in self.types.items() if re.search(pattern, name))

        model = RandomBlocks(self.architecture, self.sizes)
        model.write(path, self.vocab, type_of, tied=self.tied, context=1 << 16)


HEAD = {r"^output\.": Type.Q6_K}
Q4_K_M = HEAD | {r"[02468]\.(attn_v|attn_qkv|ffn_down)": Type.Q6_K, "": Type.Q4_K}
Q3_K_M = HEAD | {"attn_v|attn_output|ffn_down": Type.Q4_K, "": Type.Q3_K}
QWEN3_4B = Sizes(hidden=2560, layers=9, ffn=9728, heads=32, kv_heads=8, head=128)
QWEN35_4B = Sizes(
    hidden=2560, layers=8, ffn=9216, heads=16, kv_heads=4, head=256, attention_every=4,
    state=128, state_key_heads=16, state_value_heads=32, rope_sections=(11, 11, 10, 0),
)  # fmt: skip
QWEN3_30B = Sizes(
    hidden=2048, layers=6, ffn=768, heads=32, kv_heads=4, head=128, experts=128, experts_used=8
)
GPT_OSS_20B = Sizes(
    hidden=2880, layers=4, ffn=2880, heads=64, kv_heads=8, head=64, window=128, experts=32,
    experts_used=4,
)  # fmt: skip
SHAPES = {
    "qwen3-4b": Shape("qwen3", QWEN3_4B, Q4_K_M),
    "q3_k_m": Shape("qwen3", QWEN3_4B, Q3_K_M),
    "qwen3.5-4b": Shape("qwen35", QWEN35_4B, Q4_K_M),
    # Whole, with its MTP head.
    "qwen3.5-4b-mtp": Shape(
        "qwen35",
        replace(QWEN35_4B, layers=32, mtp_layers=1),
        {"token_embd": Type.Q6_K} | Q4_K_M,
        vocab=248320,
        tied=True,
    ),
    "qwen3-30b-a3b": Shape("qwen3moe", QWEN3_30B, Q4_K_M),
    "gpt-oss-20b": Shape("gpt-oss", GPT_OSS_20B, {"_exps": Type.MXFP4, "": Type.Q8_0}),
    # Qwen3-4B with all its layers in one type.
    **{kind.name.lower(): Shape("qwen3", QWEN3_4B, HEAD | {"": kind}) for kind in WEIGHT_TYPES},
}


def write_draft(
    target_path: Path, output: Path, layers: int = 5, dialect: str = "llama.cpp"
) -> None:
    """A Q4_K_M draft with a block of 16, which reads up to five of the target's layers."""
    target = read_target(target_path)
    taps = tuple(sorted({round(1 + i * (target.layer_count - 4) / 4) for i in range(5)}))
    spec = DraftSpec(
        target.hidden_size, 6144, 32, 8, 64, target.vocab_size, target.context_length, 1e-6, 16,
        16, taps, (Layer(),) * layers, Rope(64, 1e6),
    )  # fmt: skip
    config = {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "block_size": spec.block_size,
        "dflash_config": {"mask_token_id": spec.mask_token_id, "target_layer_ids": taps},
        "hidden_size": spec.hidden_size,
        "intermediate_size": spec.ffn_size,
        "num_hidden_layers": layers,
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
        dg.convert_model(folder, target_path, output, type="q4_k_m", dialect=dialect)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = parser.add_subparsers(required=True)
    draft = kinds.add_parser("draft", help="a draft of five layers for TARGET")
    draft.add_argument("target", type=Path)
    draft.add_argument("output", type=Path)
    draft.set_defaults(write=lambda args: write_draft(args.target, args.output))
    target = kinds.add_parser("target", help="a few layers of a real model's shape")
    target.add_argument("shape", choices=SHAPES)
    target.add_argument("output", type=Path)
    target.set_defaults(write=lambda args: SHAPES[args.shape].write(args.output))
    args = parser.parse_args()
    args.write(args)


if __name__ == "__main__":
    main()
