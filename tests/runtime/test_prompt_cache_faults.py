"""Whatever happens to a prompt cache's folder costs only time."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from filelock import FileLock

import dflash_gguf as dg
from dflash_gguf.runtime.core.prompt_cache import cache as cache_module
from dflash_gguf.runtime.core.prompt_cache import folder as folder_module
from dflash_gguf.runtime.core.prompt_cache.folder import Folder
from dflash_gguf.runtime.target.model import LanguageModel
from support.checkpoints import refused
from support.engines import scheduler_of
from support.interrupts import interrupt
from support.native import needs_our_kernels
from support.prompt_cache import answer, cached_and_exact, stored_files, wait_for_the_disk
from support.scripts import some_tokens

pytestmark = needs_our_kernels
PROMPT = some_tokens(300)
WRITER = Path(__file__).parents[1] / "support" / "dying_writer.py"


def damage(rng, path, others):
    data = bytearray(path.read_bytes())
    at = rng.choice([rng.randrange(24), rng.randrange(len(data) + 1)])
    match rng.randrange(6):
        case 0:
            del data[at:]
        case 1:
            data[at : at + 1] = bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1])
        case 2:
            data[at:] = bytes(len(data[at:]))  # as after a power cut
        case 3:
            data += rng.randbytes(7)
        case 4:
            data = rng.choice(others).read_bytes()
        case 5:
            data = b""
    path.write_bytes(data)


def size_of(folder):
    return sum(path.stat().st_size for path in stored_files(folder))


@pytest.mark.parametrize("kind", ["llama", "gemma4", "qwen35", "inside"])
def test_kills_damage_a_full_disk_and_two_processes_change_no_text(kind, pair, heads, tmp_path):
    rng, files = random.Random(kind), heads(kind) if kind == "inside" else pair(kind)
    cold, texts, codes, reused = dg.Engine(files[0], "none", threads=1), [PROMPT], Counter(), 0

    def some_prompt():
        prompt = rng.choice(texts)[: rng.choice([500, 500, rng.randrange(500)])]
        prompt += some_tokens(rng.randrange(1, 90), rng.randrange(99))
        texts.append(prompt + answer(cold, prompt)[0].tokens)
        return prompt, texts[-1][-12:]

    options = {"threads": 1, "prompt_cache": tmp_path, "prompt_cache_size": 0.004}
    with ExitStack() as stack:
        command = [sys.executable, "-P", WRITER, *files, tmp_path]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        writers = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(2)]
        for _ in range(10):
            work = [[some_prompt() for _ in range(2)] for _ in writers]
            for process, own in zip(writers, work, strict=True):
                fate = rng.choice(["killed", "killed", "full", "fine"])
                prompts = [prompt for prompt, _ in own]
                print(json.dumps([fate, rng.randrange(150_000), prompts]), file=process.stdin)
            for process, own in zip(writers, work, strict=True):
                code, answers = json.loads(process.stdout.readline())
                codes[code] += 1
                assert answers == [truth for _, truth in own][: len(answers) if code else None]
            assert size_of(tmp_path) <= 0.004 * 2**30
            everything = [path for path in tmp_path.rglob("*") if path.is_file()]
            for path in rng.sample(everything, min(2, len(everything))):
                damage(rng, path, everything)
            with dg.Engine(*files, **options) as engine:
                reused += cached_and_exact(engine, cold, some_prompt()[0])
    assert codes.keys() == {0, -signal.SIGKILL}
    assert reused > 300


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_each_damaged_file_is_mended_by_one_reading(architecture, open_engine, tmp_path):
    def cached():
        with open_engine(architecture, prompt_cache=tmp_path) as engine:
            return cached_and_exact(engine, cold, PROMPT)

    cold = open_engine(architecture, None)
    cached()
    whole = cached()
    assert whole >= 256
    for paths in [*([path] for path in stored_files(tmp_path)), stored_files(tmp_path)]:
        for path in paths:
            path.write_bytes(b"DFPC")
        cached()
        assert cached() == whole


def test_cells_that_are_not_finite_are_replaced(open_engine, tmp_path):
    """As when another text poisoned them, on a device."""
    cold = open_engine(case=None)
    with open_engine(case=None, prompt_cache=tmp_path) as engine:
        answer(engine, PROMPT)
    folder = Folder(tmp_path, 1 << 30)
    for path in stored_files(tmp_path):
        folder.write(path.name, np.full_like(folder.read(path.name), 255), 0)
    truth = answer(cold, PROMPT)[0].tokens
    with open_engine(case=None, prompt_cache=tmp_path) as engine:
        assert answer(engine, PROMPT)[0].tokens == truth
    assert cached_and_exact(open_engine(case=None, prompt_cache=tmp_path), cold, PROMPT) == 299


@pytest.mark.parametrize("architecture", ["gemma4", "qwen35"])
def test_ctrl_c_stores_nothing_wrong(architecture, open_engine, tmp_path):
    rng, cold = random.Random(0), open_engine(architecture, None)
    prompts = [PROMPT[:150] + some_tokens(100, seed) for seed in range(30)]
    with open_engine(architecture, prompt_cache=tmp_path) as engine:
        for _ in range(30):
            interrupt(
                rng.uniform(0.001, 0.03), lambda: engine.generate(rng.choice(prompts), max_tokens=9)
            )
    with open_engine(architecture, prompt_cache=tmp_path) as engine:
        assert sum(cached_and_exact(engine, cold, prompt) for prompt in prompts) > 0


def test_a_full_disk_gets_one_warning_and_leaves_no_part_of_a_file(open_engine, tmp_path):
    write = folder_module._write

    def fill(path, *parts):
        write(path, b"".join(parts)[:100])
        if path.name == "partial":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with open_engine(prompt_cache=tmp_path) as engine:
        with mock.patch.object(folder_module, "_write", fill), pytest.warns() as warnings:
            answer(engine, PROMPT)
            wait_for_the_disk(engine)
        assert ["No space left" in str(warning.message) for warning in warnings] == [True]
        assert {path.name for path in tmp_path.glob("*/*")} <= {"lock", "size"}
        answer(engine, PROMPT)
    assert answer(open_engine(prompt_cache=tmp_path), PROMPT)[0].stats.cached_tokens == 299


def test_it_leaves_room_on_the_disk(tmp_path):
    def usage(_):
        return mock.Mock(total=20 << 20, free=(3 << 20) - size_of(tmp_path))

    folder, piece = Folder(tmp_path, 1 << 30), np.zeros(200_000, np.uint8)
    with mock.patch.object(shutil, "disk_usage", usage):
        for used in range(30):
            folder.write(f"64-{used:040}", piece, used * 10**10)
            assert size_of(tmp_path) <= 2 << 20
    assert len(stored_files(tmp_path)) >= 8
    assert folder.has(f"64-{29:040}")


def test_the_longest_unused_text_goes_first_and_from_its_end(open_engine, tmp_path):
    def cached(prompt):
        with open_engine(case=None, prompt_cache=tmp_path, prompt_cache_size=limit) as engine:
            return answer(engine, [*prompt, 300], 1)[0].stats.cached_tokens

    # Each text has six files, and there is room for sixteen.
    limit, (first, second, third) = 0.001, (some_tokens(320, seed) for seed in range(3))
    (notes := tmp_path / "notes.txt").write_text("mine")
    assert [cached(prompt) for prompt in (first, second, first, third)] == [0, 0, 320, 0]
    assert size_of(tmp_path) <= limit * 2**30
    assert [cached(third), cached(first)] == [320, 320]
    assert 0 < cached(second) < 320
    assert notes.read_text() == "mine"


def test_a_process_that_keeps_the_lock_is_waited_for_once(open_engine, tmp_path):
    engine = open_engine(prompt_cache=tmp_path)
    with (
        FileLock(next(tmp_path.iterdir()) / "lock"),
        mock.patch.object(folder_module, "_LOCK_SECONDS", 0.01),
        mock.patch.object(folder_module, "FileLock", wraps=FileLock) as locks,
        pytest.warns(dg.DFlashWarning, match="could not keep a text"),
        engine,
    ):
        answer(engine, PROMPT)
    assert [call.args[1] for call in locks.call_args_list] == [0.01] + [0] * 11
    assert not stored_files(tmp_path)


def test_a_hybrids_interrupted_prompt_is_not_all_lost(open_engine, tmp_path):
    def stop(done, _):
        if done > 1000:
            raise KeyboardInterrupt

    prompt, cold = some_tokens(1500), open_engine("qwen35", None)
    with (
        mock.patch.object(cache_module, "_STATE_EVERY", 300),
        open_engine("qwen35", prompt_cache=tmp_path) as engine,
    ):
        with pytest.raises(KeyboardInterrupt):
            engine.generate(prompt, progress=stop)
        scheduler_of(engine).distrust_caches()  # as if it had come inside a pass
    assert cached_and_exact(open_engine("qwen35", prompt_cache=tmp_path), cold, prompt) == 512


def test_a_head_goes_on_from_the_last_state_that_was_stored_with_its_own(heads, tmp_path):
    def reply(prompt, **options):
        with dg.Engine(*heads("inside"), threads=1, prompt_cache=tmp_path) as engine:
            return answer(engine, prompt, **options)[0]

    text = PROMPT + reply(PROMPT).tokens + some_tokens(90, seed=1)
    text += [*reply(text, width=1).tokens, 300]
    assert reply(text).stats.cached_tokens == 311


def test_cells_from_a_model_that_was_overwritten_are_never_stored(pair, tmp_path):
    target, cold = shutil.copy(pair()[0], tmp_path / "t.gguf"), dg.Engine(pair()[0], threads=1)
    prompt, run = some_tokens(600), LanguageModel.run

    def overwrite(source):
        with target.open("r+b") as file:
            file.write(source.read_bytes())

    def run_while_overwritten(model, segments):
        overwrite(other)
        return run(model, segments)

    other = pair(seed=1)[0]
    with dg.Engine(target, threads=1, prompt_cache=tmp_path) as engine:
        with mock.patch.object(LanguageModel, "run", run_while_overwritten), refused("has changed"):
            engine.generate(prompt)
        overwrite(pair()[0])
        assert cached_and_exact(engine, cold, prompt) == 0


def test_another_users_files_are_not_read(open_engine, tmp_path):
    with open_engine(prompt_cache=tmp_path) as engine:
        answer(engine, PROMPT)
    with (
        pytest.warns(dg.DFlashWarning, match="another user"),
        ExitStack() as later,
        open_engine(prompt_cache=tmp_path) as engine,
    ):
        later.enter_context(mock.patch("os.geteuid", return_value=os.geteuid() + 1))
        assert answer(engine, PROMPT)[0].stats.cached_tokens == 0


def test_a_relative_folder_stays_where_it_was(open_engine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with open_engine(prompt_cache="cache") as engine:
        monkeypatch.chdir(tmp_path / "cache")
        answer(engine, PROMPT)
    assert stored_files(tmp_path / "cache")


def test_its_files_are_private_also_after_the_folder_was_deleted(open_engine, tmp_path):
    path, before = tmp_path / "new" / "cache", os.umask(0)
    try:
        with open_engine(prompt_cache=path) as engine:
            shutil.rmtree(path)
            answer(engine, PROMPT)
    finally:
        os.umask(before)
    assert stored_files(path)
    assert {entry.stat().st_mode & 0o777 for entry in [path, *path.rglob("*")]} == {0o600, 0o700}


def test_an_unusable_folder_is_refused_before_the_model_loads(files, tmp_path):
    (file := tmp_path / "file").write_text("mine")
    with mock.patch("dflash_gguf.runtime.engine_core.load_scheduler", side_effect=AssertionError):
        for path in (file, file / "below", "a\0b"):
            with refused("it cannot hold a prompt cache"):
                dg.Engine(files[0], prompt_cache=path)
        with refused("prompt_cache: it is empty"):
            dg.Engine(files[0], prompt_cache="")
        with refused("prompt_cache_size"):
            dg.Engine(files[0], prompt_cache=tmp_path, prompt_cache_size=0)
        with mock.patch("os.geteuid", return_value=os.geteuid() + 1), refused("another user"):
            dg.Engine(files[0], prompt_cache=tmp_path)
    assert file.read_text() == "mine"
