"""A fault or a slow parse holds up the generations that met it, and no others."""

import contextlib
import queue
import threading
from unittest import mock

import pytest

import dflash_gguf as dg
from dflash_gguf.runtime.options import Request
from dflash_gguf.runtime.text.job import prepare
from dflash_gguf.server.driver import Driver
from dflash_gguf.server.errors import ApiError
from dflash_gguf.server.generation import _MAX_UNREAD, Generation
from support.commands import PATIENCE
from support.engines import core_of, scheduler_of
from support.server import Server, wait_for


@contextlib.contextmanager
def driven(engine, prompts, spoil=lambda generations: None, **options):
    """The prompts' generations, in a driver that has them all from the start.

    With them comes a function that waits for one's text or status.
    """
    core, generations, delivered = core_of(engine), [], []
    for index, prompt in enumerate(prompts):
        job = prepare(core.target, Request(prompt, **{"max_tokens": 5} | options))
        delivered.append(queue.SimpleQueue())
        generations.append(Generation(core, job, index, delivered[-1].put, None))
    spoil(generations)
    with mock.patch("threading.Thread.start"):
        driver = Driver(core)
    for generation in generations:
        driver.add(generation)
    driver._thread.start()

    def outcome(generation):
        while True:
            *_, (_, item) = delivered[generation.index].get(timeout=PATIENCE)
            if isinstance(item, ApiError) or item.result:
                return item.status if isinstance(item, ApiError) else item.result.text

    try:
        yield generations, outcome
    finally:
        driver.stop()
    assert driver.failure is None


def outcomes(engine, prompts, spoil=lambda generations: None):
    with driven(engine, prompts, spoil) as (generations, outcome):
        return list(map(outcome, generations))


def held_up(method, release):
    """Makes that method of the first generation's output wait for an event."""

    def spoil(generations):
        usual = getattr(generations[0].output, method)
        setattr(generations[0].output, method, lambda *x: release.wait(PATIENCE) and usual(*x))

    return spoil


@pytest.fixture
def engine(files):
    with dg.Engine(*files, threads=1) as opened:
        yield opened


def test_a_fault_in_a_step_spares_those_that_waited(engine, library, caplog):
    planner = scheduler_of(engine).planner
    # The pass has changed the caches by then.
    faults = [KeyError("ours"), *[mock.DEFAULT] * 99]
    with mock.patch.object(planner, "observe", wraps=planner.observe, side_effect=faults):
        ends = outcomes(engine, ["One", "Two"])
    assert ends == [500, library.generate("Two", max_tokens=5).text]
    assert "Traceback" in caplog.text
    assert outcomes(engine, ["One"]) == [library.generate("One", max_tokens=5).text]


@pytest.mark.parametrize("method", ["add", "close"])
@pytest.mark.parametrize("error", [IndexError("ours"), dg.DFlashError("reply", "no", "Retry.")])
def test_a_fault_in_reading_one_answer_spares_the_others(method, error, engine, library, caplog):
    def spoil(generations):
        setattr(generations[0].output, method, mock.Mock(side_effect=error))

    ends = outcomes(engine, ["One", "Two"], spoil)
    assert ends == [500, library.generate("Two", max_tokens=5).text]
    assert ("Traceback" in caplog.text) == isinstance(error, IndexError)


@pytest.mark.parametrize("method", ["add", "close"])
def test_a_slow_parse_keeps_not_even_the_only_slot(method, engine, library):
    release, options = threading.Event(), {"max_tokens": 3 * _MAX_UNREAD, "width": 1}
    with driven(engine, ["One", "Two"], held_up(method, release), **options) as (both, outcome):
        assert outcome(both[1]) == library.generate("Two", **options).text
        assert both[0].result is None
        release.set()
        assert outcome(both[0]) == library.generate("One", **options).text


def test_a_stop_string_behind_a_slow_parse_wastes_few_rounds(engine, library):
    release, text = threading.Event(), library.generate("One", max_tokens=5).text
    options = {"max_tokens": 1500, "width": 1, "stop": text}
    with driven(engine, ["One"], held_up("add", release), **options) as ([only], outcome):
        wait_for(lambda: only.sequence.paused)
        release.set()
        assert outcome(only) == ""
        wait_for(lambda: only.sequence.retired)
    assert len(only.sequence.tokens) - len(only.prompt) <= _MAX_UNREAD + 6


def test_without_a_thread_a_generation_fails_and_the_driver_goes_on(engine, library):
    start, refusals = threading.Thread.start, [RuntimeError("can't start new thread")]

    def start_or_refuse(thread):
        if thread.name == "reader" and refusals:
            raise refusals.pop()
        start(thread)

    with mock.patch("threading.Thread.start", start_or_refuse):
        ends = outcomes(engine, ["One", "Two"])
    assert ends == [503, library.generate("Two", max_tokens=5).text]


def test_no_reader_outlives_the_driver(engine):
    with driven(engine, ["One", "Two"], max_tokens=2000, width=1) as (both, outcome):
        wait_for(lambda: both[0].first_token_seconds)
    assert outcome(both[1]) == 503
    wait_for(lambda: all(thread.name != "reader" for thread in threading.enumerate()))


# The parse of a request with seed 1 waits for a file, and then fails.
SLOW_PARSE = """
import os, sys, time
from dflash_gguf import DFlashError
from dflash_gguf.runtime.output import OutputBuilder
make = OutputBuilder.__init__
def stuck(update, model):
    print("stuck", file=sys.stderr, flush=True)
    while not os.path.exists({path!r}):
        time.sleep(0.01)
    raise DFlashError("reply", "its parser gave up", "Try again.")
def init(self, sequence, *others):
    make(self, sequence, *others)
    if sequence.params.seed == 1:
        self.add = stuck
OutputBuilder.__init__ = init
"""


def test_the_server_answers_others_during_a_slow_parse(files, tmp_path):
    before, body = SLOW_PARSE.format(path=str(tmp_path / "go")), {"prompt": "Hi", "max_tokens": 9}
    with (
        Server("--target", files[0], before=before) as server,
        server.connect("/v1/completions", body | {"seed": 1, "stream": True}) as slow,
    ):
        wait_for(lambda: server.logged("stuck"))
        assert server.http.post("/v1/completions", json=body).status_code == 200
        (tmp_path / "go").touch()
        with slow.makefile("rb") as lines:
            assert b"its parser gave up" in next(line for line in lines if b"error" in line)
        wait_for(lambda: server.logged(" 500 reply: its parser gave up"))
