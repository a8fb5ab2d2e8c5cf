"""`dflash-gguf batch`: the answers of `run`, in order, whatever interrupts it."""

import fcntl
import json
import os
import signal
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from dflash_gguf.formats.errors import NativeError
from dflash_gguf.runtime.core import scheduler
from support.commands import PROGRAM, Terminal, assert_one_error, invoke
from support.server import wait_for
from support.targets import write_target

QUESTIONS = [f"Question {number}?" * (1 + number % 3) for number in range(11)]


@pytest.fixture(autouse=True)
def questions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("questions.txt").write_text("\n".join(QUESTIONS))


@pytest.fixture
def batch(flags):
    def run(*arguments, file="questions.txt", **options):
        return invoke("batch", file, *flags, "-n", 12, *arguments, **options)

    return run


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def answers(text):
    return [(record["prompt"], record["tokens"]) for record in records(text)]


def test_each_answer_is_the_one_that_it_gets_alone_and_they_share_passes(batch, expected):
    # Each ends at another length, so they finish out of order.
    stops = [expected(question, max_tokens=12).text[-2:] for question in QUESTIONS[::4]]
    stops = [stop for stop in stops if stop and "\0" not in stop]
    truth = [expected(question, max_tokens=12, stop=stops) for question in QUESTIONS]
    assert len({len(result.tokens) for result in truth}) > 1
    with mock.patch.object(scheduler, "run_batch", wraps=scheduler.run_batch) as passes:
        result = batch("-np", 3, *(f"--stop={stop}" for stop in stops))
    assert answers(result.stdout) == [(q, r.tokens) for q, r in zip(QUESTIONS, truth, strict=True)]
    assert [record["text"] for record in records(result.stdout)] == [r.text for r in truth]
    assert max(len(call.args[2]) for call in passes.call_args_list) == 3
    assert "11 answered" in result.stderr


def test_json_lines_keep_their_ids_and_their_own_system_messages(batch, expected):
    own = [{"role": "system", "content": "Own."}, {"role": "user", "content": "Two"}]
    lines = [{"id": "a", "prompt": "One"}, {"custom_id": 7, "messages": own, "max_tokens": 3}]
    result = batch("--system", "Flag.", file="-", input="\n".join(map(json.dumps, lines)))
    first, second = records(result.stdout)
    given = [{"role": "system", "content": "Flag."}, {"role": "user", "content": "One"}]
    assert (first["id"], first["tokens"]) == ("a", expected(given, max_tokens=12).tokens)
    assert (second["custom_id"], second["tokens"]) == (7, expected(own, max_tokens=12).tokens)
    assert "line 2: max_tokens is not read" in result.stderr


def test_it_goes_on_from_wherever_its_output_was_cut(batch):
    out = Path("out.jsonl")
    assert batch("-o", out).stdout == ""
    whole = out.read_bytes()
    third = len(b"".join(whole.splitlines(keepends=True)[:3]))
    for cut, kept in ((0, 0), (5, 0), (third - 1, 2), (third, 3), (third + 90, 3)):
        out.write_bytes(whole[:cut])
        assert f"[{11 - kept} answered" in batch("-o", out).stderr
        assert answers(out.read_text()) == answers(whole.decode())
    # A draft does not change the text, so it may change, and prompts may be added.
    Path("questions.txt").write_text("\n".join([*QUESTIONS, "One more"]))
    assert "[1 answered" in batch("-o", out, "--draft", "none").stderr
    done = out.read_bytes()
    assert "12 of 12 prompts were answered before" in batch("-o", out).stderr
    assert out.read_bytes() == done


def test_after_a_kill_the_same_command_finishes_the_file(flags):
    Path("many.txt").write_text("\n".join(f"Number {number}" for number in range(300)))
    arguments, out = ["batch", "many.txt", *flags, "-n", 20, "--ignore-eos"], Path("out.jsonl")
    with subprocess.Popen([*PROGRAM, *map(str, arguments), "-o", out]) as first:
        wait_for(lambda: out.exists() and out.stat().st_size)
        first.kill()
    assert first.returncode == -signal.SIGKILL
    assert "answered before" in invoke(*arguments, "-o", out).stderr
    assert answers(out.read_text()) == answers(invoke(*arguments).stdout)


def test_a_terminal_shows_progress(flags):
    Path("many.txt").write_text("Hello\n" * 300)
    with Terminal("batch", "many.txt", *flags, "-n", 20, "-o", "out.jsonl") as terminal:
        terminal.expect("Answering")
        terminal.type("\x03")
        assert terminal.status() == 130


def test_an_output_with_other_answers_is_left_as_it_is(batch, tmp_path):
    out = Path("out.jsonl")
    batch("-o", out)
    before = out.read_bytes()
    Path("other.txt").write_text("\n".join(reversed(QUESTIONS)))
    Path("fewer.txt").write_text(QUESTIONS[0])
    other_target = write_target(tmp_path / "other.gguf", "qwen3")
    for result, cause in (
        (batch("-o", out, "--temperature", 1), "other flags"),
        (invoke("batch", "questions.txt", "-m", other_target, "-n", 12, "-o", out), "target"),
        (batch("-o", out, file="other.txt"), "line 1 is not the answer to other.txt, line 1"),
        (batch("-o", out, file="fewer.txt"), "more lines than there are prompts"),
        (batch("-o", "fewer.txt"), "line 1 is not the answer"),
        (batch("-o", "questions.txt", "--force"), "one of the inputs"),
        (batch("-o", "fewer.txt", "--force", "--grammar", "fewer.txt"), "one of the inputs"),
        (batch("-o", tmp_path), "not a regular file"),
        (batch("-o", "absent/out.jsonl"), "No such file"),
        (batch("-o", out, "--force", "-c", 4), "questions.txt, line 1"),
    ):
        assert_one_error(result, cause)
    with out.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert_one_error(batch("-o", out), "another batch is writing it")
    assert (out.read_bytes(), Path("fewer.txt").read_text()) == (before, QUESTIONS[0])
    batch("-o", out, "--force", file="fewer.txt")
    assert len(records(out.read_text())) == 1


def test_a_bad_line_is_named_before_any_answer(batch):
    Path("long.txt").write_text("Hi\n\n" + "word " * 5000)
    assert_one_error(batch("-o", "out.jsonl", file="long.txt"), "long.txt, line 3")
    assert not Path("out.jsonl").exists()


def test_a_full_disk_leaves_whole_lines(batch):
    write, lines = os.write, []

    def fill_up(descriptor, data):
        if b'"settings"' not in bytes(data) or len(lines) < 2:
            lines.extend([data] * (b'"settings"' in bytes(data)))
            return write(descriptor, data)
        write(descriptor, data[:10])
        raise OSError(28, "No space left on device")

    with mock.patch("os.write", fill_up):
        assert_one_error(batch("-o", "out.jsonl"), "out.jsonl: No space left")
    assert len(records(Path("out.jsonl").read_text())) == 2


def test_an_answer_that_fails_names_its_line_and_keeps_those_before_it(batch, expected):
    run_batch, length = scheduler.run_batch, expected("x" * 99, max_tokens=1).stats.prompt_tokens

    def fail_on_it(target, draft, entries):
        if any(entry.sequence.prompt_length == length for entry in entries):
            raise NativeError("it broke")
        return run_batch(target, draft, entries)

    Path("three.txt").write_text(f"One\n{'x' * 99}\nThree")
    with mock.patch.object(scheduler, "run_batch", fail_on_it):
        result = batch("-o", "out.jsonl", file="three.txt")
    assert_one_error(result, "in the answer to three.txt, line 2")
    assert answers(Path("out.jsonl").read_text()) == [
        ("One", expected("One", max_tokens=12).tokens)
    ]
