import pytest

import dflash_gguf as dg
from support.gguf_edit import draft_gguf
from support.targets import write_target


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A generated target and its draft."""
    folder = tmp_path_factory.mktemp("files")
    target = write_target(folder / "target.gguf")
    return target, draft_gguf(target).write(folder / "draft.gguf")


@pytest.fixture(scope="session")
def flags(files):
    return ["--target", files[0], "--draft", files[1], "--threads", 1]


@pytest.fixture
def expected(files):
    """Gives the API's answer for those files, to hold a command's against."""
    with dg.Engine(*files, threads=1) as engine:
        yield engine.generate
