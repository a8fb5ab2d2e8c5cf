"""The checkpoint fuzzers on seeded input. They assert inside, and let no stray exception pass."""

import random

import pytest

from support import checkpoint_fuzz as fuzz


def test_damaged_bytes_give_only_clear_errors(tmp_path):
    rng = random.Random(0)

    def damaged(seed):
        data = bytearray(seed)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.choice([*b'\0\xff09-,"[{', rng.randrange(256)])
        return bytes(data)

    for _ in range(1000):
        fuzz.run_json(damaged(fuzz.JSON_SEED))
        fuzz.run_weights(damaged(fuzz.WEIGHTS_SEED), tmp_path)


@pytest.mark.parametrize("make", [fuzz.DraftFuzzer, fuzz.target_fuzzer])
def test_changed_checkpoints_convert_or_are_refused(tmp_path, make):
    fuzzer, rng = make(tmp_path), random.Random(0)
    for _ in range(200):
        fuzzer.run(rng.randbytes(rng.randint(3, 10)))
