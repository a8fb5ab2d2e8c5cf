"""What a release offered still works, and what it wrote still opens.

`surface.txt` and `files/` were written by release 8376843. Add to them, and never change them.
"""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest

import dflash_gguf as dg
from dflash_gguf.convert.cached import CachedFile
from support.commands import invoke

HERE = Path(__file__).parent
TARGET = HERE / "files" / "target.gguf"
EXPECTED = json.loads((HERE / "files" / "expected.json").read_text())


def test_nothing_public_has_gone():
    released = set((HERE / "surface.txt").read_text().splitlines())
    assert released - runpy.run_path(str(HERE / "surface.py"))["surface"]() == set()


@pytest.mark.parametrize("name", EXPECTED["drafts"])
def test_a_released_draft_means_and_computes_the_same(name):
    draft, expected = HERE / "files" / name, EXPECTED["drafts"][name]
    assert (
        json.loads(invoke("inspect", draft, "--json").stdout).items() >= expected["inspect"].items()
    )
    assert dg.validate_draft(draft, TARGET, engine="dflash-gguf", strict=True).ok
    with dg.Drafter(draft, TARGET, threads=1) as drafter:
        drafter.append(np.sin(np.arange(12 * 128)).reshape(12, 128), range(12))
        np.testing.assert_allclose(drafter.logits(30)[0].max(), expected["first_logit"], rtol=0.02)
    with dg.Engine(TARGET, draft, threads=1) as engine:
        assert engine.generate("Hello", max_tokens=8).tokens == EXPECTED["tokens"]


def test_a_released_cache_entry_is_due_to_be_made_again():
    assert not CachedFile(HERE / "files" / "plain-llama.cpp.gguf", HERE / "gone", TARGET).is_sound()
