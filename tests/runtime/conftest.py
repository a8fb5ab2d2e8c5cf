import functools

import pytest

import dflash_gguf as dg
from support.gguf_edit import draft_gguf
from support.heads import write_head_pair
from support.targets import write_target


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """Gives the paths of a generated target and draft, each written once."""

    @functools.cache
    def target(architecture, **options):
        path = tmp_path_factory.mktemp(architecture) / "target.gguf"
        return write_target(path, architecture, **options)

    @functools.cache
    def write(architecture="llama", case="plain", **options):
        file = target(architecture, **options)
        return file, draft_gguf(file, case).write(tmp_path_factory.mktemp("draft") / "draft.gguf")

    return write


@pytest.fixture(scope="session")
def heads(tmp_path_factory):
    """Gives the paths of a generated target and a head of some kind, each written once."""
    return functools.cache(
        lambda kind, **options: write_head_pair(tmp_path_factory.mktemp("head"), kind, **options)
    )


@pytest.fixture
def open_engine(pair):
    """Opens an engine on a generated pair, or with `case=None` on the target alone."""

    def open_it(architecture="llama", case="plain", threads=1, **options):
        target, draft = pair(architecture, case or "plain")
        return dg.Engine(target, case and draft, threads=threads, **options)

    return open_it


@pytest.fixture
def engine(open_engine):
    with open_engine() as opened:
        yield opened
