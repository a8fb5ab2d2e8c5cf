import shutil

import pytest

from dflash_gguf.cli import demo
from support.causal_lms import write_causal_lm
from support.commands import invoke
from support.drafts import write_checkpoint


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The demo's cache folder, with generated checkpoints in place of the real ones."""
    write_causal_lm(tmp_path / "target")
    monkeypatch.setattr(demo, "TARGET", tmp_path / "target")
    monkeypatch.setattr(demo, "DRAFT", write_checkpoint(tmp_path / "draft"))
    monkeypatch.setattr(demo, "_TOKENS", 12)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    return tmp_path / "a cache" / "dflash-gguf" / "demo"


def converted():
    result = invoke("demo", "--threads", 1)
    assert result.exit_code == 0, result.stderr
    return [role for role in ("target", "draft") if f"Converting the {role}" in result.stderr]


def test_a_second_run_needs_no_source(cache):
    assert converted() == ["target", "draft"]
    shutil.rmtree(demo.TARGET)
    assert converted() == []


def test_a_damaged_or_stale_entry_is_rebuilt(cache):
    converted()
    for role in ("target", "draft"):
        path = cache / f"{role}-q8_0.gguf"
        sound = path.read_bytes()
        path.write_bytes(sound[:-200] + bytes(200))
        assert converted() == [role]
        assert path.read_bytes() == sound
    write_checkpoint(demo.DRAFT, seed=1)
    assert converted() == ["draft"]


def test_a_cache_that_cannot_be_written(cache):
    cache.parents[1].write_text("a file")
    result = invoke("demo")
    assert result.exit_code == 2
    assert "Set XDG_CACHE_HOME" in result.stderr


def test_output(cache):
    output = invoke("demo", "--threads", 1).stdout
    for part in ("A code prompt", "Plain tokens/s", "Tokens a round", f"--target '{cache}"):
        assert part in output
    assert output.count(" yes\n") == 2
