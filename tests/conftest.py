import gc
import json
import os
from unittest import mock

import pytest
from xxhash import xxh3_128_hexdigest

import dflash_gguf as dg
from dflash_gguf.runtime import heap
from dflash_gguf.runtime.target import passed_trials
from support.gguf_edit import draft_gguf
from support.targets import write_target

# The tests expect a CPU's rounding and our kernels. Set this to run them on a GPU all the same.
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")


def pytest_sessionstart():
    gc.disable()


def pytest_collection_finish():
    # Or each full collection walks through all that torch and transformers have imported.
    gc.freeze()
    gc.enable()


@pytest.fixture(scope="session", autouse=True)
def quick_malloc():
    """An engine has malloc map each large block anew, and page faults would slow the oracles."""
    with heap.keeping_freed_memory(), mock.patch.object(heap, "_mallopt"):
        yield


@pytest.fixture(autouse=True)
def shared_trials(monkeypatch):
    """Tests write the same small models again and again, and one trial load does for all copies."""

    def key(request, paths):
        if any(path.stat().st_size > 16 << 20 for path in paths):
            return passed_trials.trial_key(request, paths)
        asked = json.dumps(request)
        for path in paths:
            asked = asked.replace(str(path.absolute()), "a file")
        data = [asked.encode(), *(path.read_bytes() for path in paths)]
        return xxh3_128_hexdigest(b"".join(data))

    monkeypatch.setattr("dflash_gguf.runtime.target.trial_load.trial_key", key)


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
def quantised_demo_pair(tmp_path_factory):
    """The same in Q8_0, as the demo runs them."""
    from support.authors import DEMO_DRAFT, DEMO_TARGET

    folder = tmp_path_factory.mktemp("quantised-demo-pair")
    target = dg.convert_model(DEMO_TARGET, output=folder / "target.gguf")
    yield target, dg.convert_model(DEMO_DRAFT, target, folder / "draft.gguf")
    target.unlink()


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A generated target and its draft."""
    folder = tmp_path_factory.mktemp("files")
    target = write_target(folder / "target.gguf")
    return target, draft_gguf(target).write(folder / "draft.gguf")
