"""Whatever goes wrong, the output name holds the old file or a whole new one."""

import errno
import os
import signal
import subprocess
import sys

import pytest

from dflash_gguf.convert import conversion, convert_model
from support.checkpoints import refused
from support.sound import open_draft

OLD = b"an earlier file"
# The command, with a signal to itself once some of the file is written.
SIGNALLED = """
import os, signal, sys
from dflash_gguf.cli import convert
from dflash_gguf.cli.main import main

def stop(done, total):
    if done > total / 2:
        os.kill(os.getpid(), int(sys.argv[1]))

signal.signal(signal.SIGINT, signal.default_int_handler)
original = convert.write_files
convert.write_files = lambda plans, output, force, _: original(plans, output, force, stop)
main(sys.argv[2:])
"""


def contents(out):
    return {path.name: path.read_bytes() for path in out.parent.iterdir()}


def test_an_existing_file_needs_force(source, target, out):
    out.write_bytes(OLD)
    with refused("already exists. Pass --force"):
        convert_model(source, target, out)
    assert contents(out) == {out.name: OLD}
    assert open_draft(convert_model(source, target, out, force=True)).dialect == "llama.cpp"


def test_a_file_that_appears_meanwhile_is_kept(source, target, out):
    with refused("already exists"):
        convert_model(source, target, out, progress=lambda *_: out.write_bytes(OLD))
    assert contents(out) == {out.name: OLD}


def test_no_input_is_replaced_even_by_force(source, target, out):
    convert_model(source, target, out)
    link = out.with_name("link.gguf")
    link.symlink_to(target)
    for origin, victim in [
        (source, source / "model.safetensors"),
        (source, source / "config.json"),
        (source, target),
        (source, link),
        (out, out),
    ]:
        before = victim.read_bytes()
        with refused("an input of this conversion"):
            convert_model(origin, target, victim, force=True)
        assert victim.read_bytes() == before


def test_an_input_named_like_the_partial_file_is_kept(source, target, out):
    partial = convert_model(source, target, out.with_name(f".{out.name}.partial"))
    before = partial.read_bytes()
    with refused("an input of this conversion"):
        convert_model(partial, target, out)
    assert contents(out) == {partial.name: before}


def test_a_pipe_is_not_replaced(source, target, out):
    os.mkfifo(out)
    with refused("not a regular file"):
        convert_model(source, target, out, force=True)


def test_an_unwritable_place_is_explained(source, target, out):
    out.write_bytes(OLD)
    with refused("cannot be written"):
        convert_model(source, target, out / "inside.gguf")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")  # noqa: PTH110
@pytest.mark.parametrize("existing", [False, True])
def test_a_disk_that_fills_up(source, target, out, monkeypatch, existing):
    if existing:
        out.write_bytes(OLD)
    before, write_gguf = contents(out), conversion.write_gguf

    def onto_a_full_disk(file, *arguments):
        os.dup2(full.fileno(), file.fileno())
        return write_gguf(file, *arguments)

    monkeypatch.setattr(conversion, "write_gguf", onto_a_full_disk)
    with open("/dev/full", "wb") as full, refused("the disk is full"):  # noqa: PTH123
        convert_model(source, target, out, force=True)
    assert contents(out) == before


def test_a_quota_that_shows_only_at_the_end(source, target, out, monkeypatch):
    def over_quota(_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(os, "fsync", over_quota)
    with refused("the disk is full"):
        convert_model(source, target, out)
    assert contents(out) == {}


@pytest.mark.parametrize(
    ("sent", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)]
)
def test_a_signal_keeps_the_old_file(source, target, out, sent, status):
    out.write_bytes(OLD)
    arguments = [str(int(sent)), "convert", source, "--target", target, "-o", out, "--force"]
    done = subprocess.run([sys.executable, "-c", SIGNALLED, *arguments], capture_output=True)
    assert (done.returncode, b"Traceback" in done.stderr) == (status, False)
    assert out.read_bytes() == OLD
    assert len(contents(out)) == (3 if sent == signal.SIGKILL else 1)
    # A shorter file than the one left behind.
    size = convert_model(source, target, out, type="q4_0", force=True).stat().st_size
    assert list(contents(out)) == [out.name]
    assert convert_model(source, target, out, type="q4_0", force=True).stat().st_size == size


def test_two_conversions_do_not_share_an_output(source, target, out):
    def second(*_):
        with refused("another conversion is writing it"):
            convert_model(source, target, out)

    assert open_draft(convert_model(source, target, out, progress=second)).dialect == "llama.cpp"
