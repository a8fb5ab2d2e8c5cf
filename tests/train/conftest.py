import pytest

from support.training import write_learnable


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return write_learnable(tmp_path_factory.mktemp("learnable") / "target.gguf")
