"""Coverage-guided fuzzing of the GGUF readers. Needs `pip install atheris`.

PYTHONPATH=tests python tests/fuzz/fuzz_gguf.py header -max_total_time=600
PYTHONPATH=tests python tests/fuzz/fuzz_gguf.py pair -max_total_time=600
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["dflash_gguf"]):
    from support.gguf_edit import Gguf
    from support.gguf_fuzz import PairFuzzer, parse_bytes


def main(mode, *flags):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        corpus = folder / "corpus"
        corpus.mkdir()
        if mode == "header":
            seed = Gguf().key("general.alignment", 32).key("tokens", ["a", "bc"]).key("ids", [1, 2])
            seed.key("name", "x").tensor("a", (1, 2)).tensor("b", (2,)).write(corpus / "seed")
            run, longest = (lambda data: parse_bytes(data, folder)), 1024
        else:
            run, longest = PairFuzzer(folder).run, 24
        limits = [f"-max_len={longest}", "-len_control=0", "-timeout=10", "-rss_limit_mb=1024"]
        atheris.Setup([sys.argv[0], str(corpus), *limits, *flags], run)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
