import pytest

import dflash_gguf as dg


@pytest.fixture(scope="session")
def flags(files):
    return ["--target", files[0], "--draft", files[1], "--threads", 1]


@pytest.fixture
def expected(files):
    """Gives the API's answer for those files, to hold a command's against."""
    with dg.Engine(*files, threads=1) as engine:
        yield engine.generate
