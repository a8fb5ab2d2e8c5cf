import os

import pytest

import dflash_gguf as dg
from support.gguf_edit import draft_gguf
from support.targets import write_target

# The tests expect a CPU's rounding and our kernels. Set this to run them on a GPU all the same.
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Nothing goes into the user's cache, but models are still found in Hugging Face's."""
    from huggingface_hub.constants import HF_HOME

    os.environ["HF_HOME"] = HF_HOME
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def demo_pair(tmp_path_factory):
    """The demo's real target and trained draft as F32 files, converted once."""
    from support.authors import DEMO_DRAFT, DEMO_TARGET  # imports torch, which is slow

    folder = tmp_path_factory.mktemp("demo-pair")
    target = dg.convert_model(DEMO_TARGET, output=folder / "target.gguf", type="f32")
    yield target, dg.convert_model(DEMO_DRAFT, target, folder / "draft.gguf", type="f32")
    # pytest keeps its last three folders, and this file has 540 MB.
    target.unlink()


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A generated target and its draft."""
    folder = tmp_path_factory.mktemp("files")
    target = write_target(folder / "target.gguf")
    return target, draft_gguf(target).write(folder / "draft.gguf")
