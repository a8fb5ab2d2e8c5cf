"""Coverage-guided fuzzing of the checkpoint readers. Needs `pip install atheris`.

PYTHONPATH=tests python tests/fuzz/fuzz_checkpoint.py MODE -max_total_time=600

MODE is json, weights, draft or target.
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["dflash_gguf"]):
    from support import checkpoint_fuzz as fuzz


def main(mode, *flags):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (corpus := folder / "corpus").mkdir()
        if mode == "json":
            run, seed = fuzz.run_json, fuzz.JSON_SEED
        elif mode == "weights":
            run, seed = (lambda data: fuzz.run_weights(data, folder)), fuzz.WEIGHTS_SEED
        else:
            fuzzer = {"draft": fuzz.DraftFuzzer, "target": fuzz.target_fuzzer}[mode](folder)
            run, seed = fuzzer.run, bytes(range(5))
        (corpus / "seed").write_bytes(seed)
        limits = [
            f"-max_len={4 * len(seed)}",
            "-len_control=0",
            "-timeout=10",
            "-rss_limit_mb=1024",
        ]
        atheris.Setup([sys.argv[0], str(corpus), *limits, *flags], run)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
