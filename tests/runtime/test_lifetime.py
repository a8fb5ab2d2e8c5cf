"""Closing, forking, signal handlers and files that change, while models are loaded."""

import gc
import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

import dflash_gguf as dg
from dflash_gguf.runtime.loading import devices
from dflash_gguf.runtime.target.model import LanguageModel
from support.checkpoints import refused
from support.engines import scheduler_of
from support.scripts import some_tokens

PROMPT = some_tokens(9)
MAPS = Path("/proc/self/maps")


@pytest.fixture
def copies(pair, tmp_path):
    return [Path(shutil.copy(file, tmp_path)) for file in pair()]


def during_a_pass(action):
    """Do `action` inside every pass, as a signal handler would."""
    run = LanguageModel.run
    return mock.patch.object(LanguageModel, "run", lambda *a: (action(), run(*a))[1])


@pytest.mark.skipif(not MAPS.exists(), reason="needs Linux")
def test_close_unmaps_the_files_whatever_streams_are_left(copies):
    gc.disable()
    try:
        with dg.Engine(*copies, threads=1) as engine:
            streams = [engine.stream(PROMPT, grammar="root ::= [a-z]+") for _ in range(3)]
            next(streams[0]), next(streams[1])
            assert str(copies[0]) in MAPS.read_text()
        assert str(copies[0].parent) not in MAPS.read_text()
    finally:
        gc.enable()
    for stream in streams:
        with refused("closed"):
            list(stream)


def test_close_ends_running_and_waiting_generations_within_a_round(engine):
    passes, running = [], threading.Event()
    with during_a_pass(lambda: (passes.append(1), running.set())), ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(engine.generate, PROMPT) for _ in range(2)]
        running.wait()
        engine.close()
        for future in futures:
            with refused("closed"):
                future.result()
    assert len(passes) < 500


def test_close_from_inside_a_pass(engine):
    with during_a_pass(engine.close), refused("closed"):
        engine.generate(PROMPT)


def test_a_waiting_generation_can_be_cancelled(engine):
    inside, release, cancel = threading.Event(), threading.Event(), threading.Event()
    with during_a_pass(lambda: (inside.set(), release.wait())), ThreadPoolExecutor(1) as pool:
        first = pool.submit(engine.generate, PROMPT, max_tokens=2)
        inside.wait()
        threading.Timer(0.01, cancel.set).start()
        assert engine.generate(PROMPT, cancel=cancel).finish_reason == "cancelled"
        release.set()
        assert len(first.result().tokens) == 2


def test_a_call_from_inside_a_pass_is_refused_and_harms_nothing(engine):
    def reenter():
        with refused("signal handler"):
            engine.generate([301] * 30, max_tokens=2)

    truth = engine.generate(PROMPT, max_tokens=20).tokens
    with during_a_pass(reenter):
        assert engine.generate(PROMPT, max_tokens=20).tokens == truth


@pytest.mark.parametrize("role", [0, 1], ids=["target", "draft"])
def test_a_file_that_is_written_to_is_noticed(role, copies):
    engine, drafter = dg.Engine(*copies, threads=1), dg.Drafter(*copies[::-1], threads=1)
    os.truncate(copies[role], 0)
    for use in (lambda: engine.generate(PROMPT), lambda: drafter.propose(300)):
        with refused(f"{copies[role].name}: it has changed"):
            use()


def test_a_file_that_is_replaced_or_deleted_goes_on_working(copies, pair):
    engine = dg.Engine(*copies, threads=1, width=4)
    truth = engine.generate(PROMPT, max_tokens=9).tokens
    Path(shutil.copy(pair(seed=1)[0], copies[0].with_name("new"))).replace(copies[0])
    copies[1].unlink()
    assert engine.generate(PROMPT, max_tokens=9).tokens == truth


def in_a_child(work):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def report():
        try:
            sender.send(work())
        except dg.DFlashError as error:
            sender.send(str(error))

    child = context.Process(target=report, daemon=True)
    child.start()
    try:
        assert receiver.poll(60), "the child hangs"
        return receiver.recv()
    finally:
        child.kill()


def test_a_forked_child_runs_its_parents_engine_and_its_own(open_engine, pair):
    def answers():
        return [e.generate(PROMPT, max_tokens=5).tokens for e in (engine, open_engine(threads=2))]

    engine, target = open_engine(threads=2), dg.Target(pair()[0], threads=2)
    expected = answers()
    target.feed(PROMPT)
    assert in_a_child(answers) == expected


def test_a_child_that_was_forked_after_a_gpu_started_gets_an_error(open_engine):
    with mock.patch.object(devices, "_GPU_PROCESS", os.getpid()):
        open_engine()
        assert "spawn" in in_a_child(lambda: open_engine(gpu_layers=0))


def test_a_child_that_was_forked_during_a_pass_gets_an_error(engine):
    inside, release = threading.Event(), threading.Event()
    with during_a_pass(lambda: (inside.set(), release.wait())), ThreadPoolExecutor(1) as pool:
        pool.submit(engine.generate, PROMPT, max_tokens=2)
        inside.wait()
        try:
            assert "forked" in in_a_child(lambda: engine.generate(PROMPT))
        finally:
            release.set()


def test_a_child_that_was_forked_during_a_load_loads_its_own(engine, open_engine):
    inside, release = threading.Event(), threading.Event()

    def load():
        with scheduler_of(engine).target.compute.loading():
            inside.set()
            release.wait()

    def answer():
        return open_engine().generate(PROMPT, max_tokens=5).tokens

    expected = answer()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(load)
        inside.wait()
        try:
            assert in_a_child(answer) == expected
        finally:
            release.set()


@pytest.mark.skipif(not MAPS.exists(), reason="needs Linux")
def test_models_are_freed_at_exit_even_under_a_daemon_thread(copies):
    program = """
import atexit, sys, threading
atexit.register(lambda: print(sys.argv[1] in open("/proc/self/maps").read()))
import dflash_gguf as dg
engine, target = dg.Engine(*sys.argv[1:], threads=1), dg.Target(sys.argv[1], threads=1)
begun = threading.Event()
def work():
    while True:
        engine.generate([300], progress=lambda *_: begun.set())
threading.Thread(target=work, daemon=True).start()
begun.wait()
"""
    done = subprocess.run([sys.executable, "-c", program, *copies], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "False\n", "")
