"""The cache of converted checkpoints follows its inputs, and the converter."""

import os
import shutil
import stat
from pathlib import Path
from unittest import mock

import pytest

import dflash_gguf as dg
from dflash_gguf.convert import cached, stamp
from dflash_gguf.convert.named import as_gguf
from support.checkpoints import refused
from support.drafts import write_checkpoint
from support.gguf_edit import Gguf
from support.hub import serve_hub
from support.targets import write_target

WEIGHTS = Path("draft/model.safetensors")


@pytest.fixture(autouse=True)
def workplace(files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    previous = os.umask(0o022)
    shutil.copyfile(files[0], "target.gguf")
    write_checkpoint("draft")
    WEIGHTS.chmod(0o644)
    yield
    os.umask(previous)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    repos = {"owner/draft": contents("draft"), "owner/target": {"t.gguf": read("target.gguf")}}
    with serve_hub(repos, tmp_path / "hub", monkeypatch) as server:
        yield server


def read(path):
    return Path(path).read_bytes()


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def converts(name="draft", target="target.gguf"):
    """Whether a start converts. Either way, it must get what converting would give."""
    with mock.patch.object(cached, "write_files", wraps=cached.write_files) as write:
        path = as_gguf(name, target)
    assert read(path) == read(dg.convert_model(name, target, "fresh.gguf", force=True))
    return write.called


def flip_a_bit(path, offset=-1000):
    """In place, with its times put back."""
    status, data = path.stat(), bytearray(read(path))
    data[offset] ^= 0x40
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


CHANGES = {
    "one weight": lambda: flip_a_bit(WEIGHTS),
    "a card is added": lambda: Path("draft/README.md").write_text("---\nlicense: mit\n---\n"),
    "a template is added": lambda: Path("draft/additional_chat_templates/a.jinja").touch(),
    "a file is removed": lambda: Path("draft/extra.json").unlink(),
    "the target": lambda: write_target(Path("target.gguf"), seed=1),
    "the cached file": lambda: flip_a_bit(next(Path("cache").rglob("*.gguf"))),
    "the stamp": lambda: os.truncate(next(Path("cache").rglob("*.stamp")), 60),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_makes_a_new_file_once(change):
    Path("draft/extra.json").write_text("{}")
    Path("draft/additional_chat_templates").mkdir()
    assert converts()
    CHANGES[change]()
    assert [converts(), converts()] == [True, False]


def test_other_weights_are_noticed_where_no_time_is_kept(monkeypatch):
    monkeypatch.setattr(stamp, "status_of", lambda _: "fixed")
    converts()
    write_checkpoint("draft", seed=1)
    assert converts()


def test_a_later_split_of_the_target_counts():
    target = write_target(Path("t.gguf"), splits=2)
    converts(target=target)
    flip_a_bit(Path("t-00002-of-00002.gguf"))
    assert converts(target=target)


def test_touching_converts_nothing_and_is_read_whole_only_once():
    converts()
    Path("draft/optimizer.pt").write_text("no input")
    for path in (WEIGHTS, Path("target.gguf"), *Path("cache").rglob("*.gguf")):
        os.utime(path, (0, 0))
    assert not converts()
    with mock.patch.object(stamp, "_digest", side_effect=AssertionError):
        assert not converts()


@pytest.mark.parametrize("module", ["convert/plan.py", "formats/checkpoint/schemas/zlab.py"])
def test_any_change_of_the_converter_makes_a_new_file(module, tmp_path, monkeypatch):
    for name in ("convert", "formats"):
        shutil.copytree(stamp._PACKAGE / name, tmp_path / "package" / name)
    monkeypatch.setattr(stamp, "_PACKAGE", tmp_path / "package")
    monkeypatch.setattr(stamp, "converter_digest", stamp.converter_digest.__wrapped__)
    assert [converts(), converts()] == [True, False]
    with (tmp_path / "package" / module).open("a") as file:
        file.write("FIXED = True\n")
    assert [converts(), converts()] == [True, False]


def test_a_snapshot_that_has_moved_makes_a_new_file(hub):
    assert converts("owner/draft")
    hub.repos["owner/draft"], hub.main = contents(write_checkpoint("next", seed=1)), "3" * 40
    dg.convert_model("owner/draft", "target.gguf", "elsewhere.gguf")
    assert [converts("hf.co/owner/draft"), converts("owner/draft")] == [True, False]


def test_a_new_revision_of_a_target_on_the_hub_makes_a_new_draft(hub):
    assert converts(target="owner/target/t.gguf")
    renamed = Gguf.read(Path("target.gguf")).key("general.name", "Next").to_bytes()
    hub.repos["owner/target"], hub.main = {"t.gguf": renamed}, "3" * 40
    assert [converts(target="owner/target/t.gguf") for _ in range(2)] == [True, False]


def test_clearing_the_hubs_cache_costs_no_request(hub):
    path = as_gguf("owner/draft", "target.gguf")
    shutil.rmtree("hub")
    hub.requests.clear()
    assert (as_gguf("owner/draft", "target.gguf"), hub.requests) == (path, [])


def as_released(name):
    """An entry as release 066a919 left it: sizes and times, and nothing of the converter."""
    path = as_gguf(name, "target.gguf")
    inputs = [*sorted(Path(name).glob("*")), Path("target.gguf")]
    lines = (f"{s.st_size} {s.st_mtime_ns}\n" for s in map(os.stat, [path, *inputs]))
    Path(f"{path}.stamp").write_text("".join(lines))
    return path


@pytest.mark.parametrize("name", ["draft", "owner/draft"])
def test_a_released_entry_is_converted_again_even_offline(name, hub):
    as_released(name)
    hub.unplug()
    assert [converts(name), converts(name)] == [True, False]


@pytest.mark.parametrize(
    ("name", "gone"), [("draft", "draft"), ("draft", WEIGHTS), ("owner/draft", "hub")]
)
def test_an_entry_whose_source_has_gone_is_kept_and_offered(name, gone, hub):
    old = read(path := as_released(name))
    hub.unplug()
    Path(gone).rename("away")
    with refused("earlier conversion") as error:
        as_gguf(name, "target.gguf")
    assert str(error.value).endswith(str(path))
    assert read(path) == old
    assert dg.validate_draft(path, "target.gguf", header_only=True).ok


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("later", [False, True], ids=["before", "after"])
@pytest.mark.parametrize(
    ("path", "given", "expected"),
    [
        (WEIGHTS, 0o644, 0o644),
        (WEIGHTS, 0o600, 0o600),
        (WEIGHTS, 0o640, 0o640),
        ("draft", 0o700, 0o600),
        ("target.gguf", 0o600, 0o600),
    ],
)
def test_the_file_is_as_private_as_its_inputs(path, given, expected, later):
    if later:
        converts()
    Path(path).chmod(given)
    assert converts() != later
    assert {mode(file) for file in Path("cache").rglob("*.gguf*")} == {expected}
