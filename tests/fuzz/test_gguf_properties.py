"""The fuzzers' checks on seeded input. They assert inside, and let no stray exception pass."""

import random

from support.gguf_edit import draft_gguf
from support.gguf_fuzz import PairFuzzer, parse_bytes
from support.targets import write_target


def test_damaged_header_bytes_give_only_clear_errors(tmp_path):
    file = draft_gguf(write_target(tmp_path / "t.gguf"), "yarn", "lucebox").key("words", ["a", "b"])
    sound, rng = file.to_bytes()[:4096], random.Random(0)
    for _ in range(1500):
        data = bytearray(sound)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.choice([0, 1, 9, 255, rng.randrange(256)])
        parse_bytes(bytes(data), tmp_path)


def test_damaged_pairs_give_only_findings_and_clear_errors(tmp_path):
    fuzzer, rng = PairFuzzer(tmp_path), random.Random(0)
    for _ in range(100):
        fuzzer.run(rng.randbytes(rng.randint(4, 16)))
