"""Time and peak memory of `dflash-gguf convert`, beside llama.cpp's converter.

python benchmarks/convert_speed.py LLAMA_CPP/convert_hf_to_gguf.py

Both turn the same generated 0.5 GB bf16 draft into q8_0, in interleaved rounds, with the same
checkpoint folder as target. Ours then converts a draft ten times the size. Needs 9 GB of disk.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from interleave import interleave, print_table, ratio

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
HIDDEN, LAYERS, HEADS, KV_HEADS, HEAD = 2048, 5, 16, 4, 128
# The FFN widths that give 0.5 GB and 5 GB.
SMALL, LARGE = 5760, 79104


def prepare(folder: Path) -> Path:
    """Write both drafts, and return the target's folder."""
    from dflash_gguf.formats.hub.resolve import resolve_checkpoint

    for ffn in (SMALL, LARGE):
        write_draft(folder / str(ffn), ffn)
    os.sync()
    return resolve_checkpoint(TARGET, weights=False).folder


def write_draft(folder: Path, ffn: int) -> None:
    import torch
    from safetensors.torch import save_file

    def weights(shapes: dict[str, tuple[int, ...]]) -> dict[str, torch.Tensor]:
        return {f"{k}.weight": (torch.randn(s) * 0.02).bfloat16() for k, s in shapes.items()}

    config = {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "hidden_size": HIDDEN,
        "intermediate_size": ffn,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD,
        "vocab_size": 49152,
        "rope_theta": 1e6,
        "dflash_config": {"mask_token_id": 16, "target_layer_ids": [1, 6, 11, 16, 21]},
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    top = weights({"fc": (HIDDEN, 5 * HIDDEN), "hidden_norm": (HIDDEN,), "norm": (HIDDEN,)})
    layer = weights(
        {f"{x}_layernorm": (HIDDEN,) for x in ("input", "post_attention")}
        | {f"self_attn.{x}_norm": (HEAD,) for x in "qk"}
        | {f"self_attn.{x}_proj": (HEADS * HEAD, HIDDEN) for x in "qo"}
        | {f"self_attn.{x}_proj": (KV_HEADS * HEAD, HIDDEN) for x in "kv"}
        | {f"mlp.{x}_proj": (ffn, HIDDEN) for x in ("gate", "up")}
        | {"mlp.down_proj": (HIDDEN, ffn)}
    )
    shards = [top, *({f"layers.{i}.{k}": t for k, t in layer.items()} for i in range(LAYERS))]
    for number, shard in enumerate(shards, 1):
        save_file(shard, folder / f"model-{number:05}-of-{len(shards):05}.safetensors")


def measure(command: list[object], output: Path) -> tuple[float, float]:
    """Seconds and peak resident megabytes of one run."""
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, *map(str, command)], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            log.seek(0)
            sys.exit(log.read().decode())
    output.unlink()
    return seconds, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="llama.cpp's convert_hf_to_gguf.py")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # In another process: a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            target = pool.submit(prepare, folder).result()
        small, large, out = folder / str(SMALL), folder / str(LARGE), folder / "out.gguf"
        ours = ["-m", "dflash_gguf.cli", "convert", "--target", target, "--type", "q8_0", "-o", out]
        peer = [arguments.peer, "--target-model-dir", target, "--outtype", "q8_0", "--outfile", out]
        commands = {
            "llama.cpp": [*peer, small],
            "ours": [*ours, small],
            "ours, large": [*ours, large],
        }
        peaks = {label: [] for label in commands}

        def run(label: str, _round: int) -> float:
            seconds, peak = measure(commands[label], out)
            peaks[label].append(peak)
            return seconds

        times = interleave({x: partial(run, x) for x in commands}, range(arguments.rounds))
        rows = [
            (
                label,
                sum(path.stat().st_size for path in command[-1].iterdir()) / 1e9,
                median(times[label]),
                ratio(times[label], times["ours"]),
                round(median(peaks[label])),
                ratio(peaks[label], peaks["ours"]),
            )
            for label, command in commands.items()
        ]
    print_table(("converter", "draft, GB", "seconds", "over ours", "peak MB", "over ours"), rows)


if __name__ == "__main__":
    main()
