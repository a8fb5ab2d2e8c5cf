import pytest

from support.drafts import write_checkpoint
from support.targets import write_target


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("target") / "target.gguf")


@pytest.fixture
def source(tmp_path):
    return write_checkpoint(tmp_path / "draft")


@pytest.fixture
def out(tmp_path):
    """An output name in a folder of its own."""
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "draft.gguf"
