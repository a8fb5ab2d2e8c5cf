"""A fault in our own code fails the generations that met it, and no others."""

import queue
from unittest import mock

import pytest

import dflash_gguf as dg
from dflash_gguf.runtime.options import Request
from dflash_gguf.runtime.text.job import prepare
from dflash_gguf.server.driver import Driver, Generation
from dflash_gguf.server.errors import ApiError
from support.commands import PATIENCE
from support.engines import core_of, scheduler_of


def outcomes(engine, prompts, spoil=lambda generations: None):
    """The text or the status of each prompt, from a driver that has them all from the start."""
    target, delivered, ends = scheduler_of(engine).target, queue.SimpleQueue(), {}
    jobs = [prepare(target, Request(prompt, max_tokens=5)) for prompt in prompts]
    generations = [Generation(core_of(engine), job, index) for index, job in enumerate(jobs)]
    spoil(generations)
    with mock.patch("threading.Thread.start"):
        driver = Driver(core_of(engine), delivered.put)
    for generation in generations:
        driver.add(generation)
    driver._thread.start()
    while len(ends) < len(prompts):
        for generation, item in delivered.get(timeout=PATIENCE):
            if isinstance(item, ApiError) or item.result:
                ends[generation] = item.status if isinstance(item, ApiError) else item.result.text
    driver.stop()
    assert driver.failure is None
    return [ends[generation] for generation in generations]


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


def test_a_fault_in_reading_one_answer_spares_the_others(engine, library):
    def spoil(generations):
        generations[0].output.add = mock.Mock(side_effect=IndexError("ours"))

    ends = outcomes(engine, ["One", "Two"], spoil)
    assert ends == [500, library.generate("Two", max_tokens=5).text]
