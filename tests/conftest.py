import pytest

import dflash_gguf as dg


@pytest.fixture(scope="session")
def demo_pair(tmp_path_factory):
    """The demo's real target and trained draft as F32 files, converted once."""
    from support.authors import DEMO_DRAFT, DEMO_TARGET  # imports torch, which is slow

    folder = tmp_path_factory.mktemp("demo-pair")
    target = dg.convert_model(DEMO_TARGET, output=folder / "target.gguf", type="f32")
    yield target, dg.convert_model(DEMO_DRAFT, target, folder / "draft.gguf", type="f32")
    # pytest keeps its last three folders, and this file has 540 MB.
    target.unlink()
