"""Memory stays flat, without the help of the cycle collector."""

import ctypes
import gc
import itertools
import random
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import dflash_gguf as dg
from support.engines import scheduler_of
from support.scripts import some_tokens

STATUS = Path("/proc/self/status")
MIB = 1 << 20

pytestmark = pytest.mark.skipif(
    not (STATUS.exists() and hasattr(ctypes.CDLL(None), "mallinfo2")), reason="needs Linux's glibc"
)


class Heap(ctypes.Structure):
    _fields_ = [("sizes", ctypes.c_size_t * 10)]


def usage():
    """Bytes that malloc has handed out, which unlike resident pages is exact, and mapped bytes."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Heap
    arenas, _, _, _, large, _, _, small, *_ = mallinfo().sizes
    mapped = 1024 * int(STATUS.read_text().partition("VmSize:")[2].split()[0])
    return large + small, mapped - arenas - large


def growth(work, warm_up, count):
    gc.collect()
    gc.disable()
    try:
        for _ in range(warm_up):
            work()
        before = usage()
        for _ in range(count):
            work()
        return max(now - then for now, then in zip(usage(), before, strict=True))
    finally:
        gc.enable()


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_200_generations_cancelled_at_random(architecture, open_engine):
    engine, rng = open_engine(architecture, draft_context=32), random.Random(0)

    def generate():
        cancel, prompt = threading.Event(), some_tokens(rng.randint(1, 90), rng.randrange(3))
        options = rng.choice([{}, {"width": 8}, {"temperature": 1, "grammar": "root ::= [a-z]+"}])
        stream = engine.stream(prompt, cancel=cancel, **options)
        list(itertools.islice(stream, rng.randrange(12)))
        if rng.random() < 0.3:
            engine.generate([300], max_tokens=2)
        if rng.random() < 0.5:
            cancel.set()
            list(stream)

    # Graphs of a new size may still be made, but a leak of 20 kB a generation would show.
    assert growth(generate, 150, 200) < 4 * MIB


@pytest.mark.parametrize("proposer", ["dflash", "small model"])
def test_1000_batched_requests(proposer, pair):
    target, draft = pair()
    engine = dg.Engine(target, draft if proposer == "dflash" else target, threads=1, parallel=4)
    # Measured times would size the prompts' chunks, and a chunk of a new size gets a new graph.
    costs = scheduler_of(engine).planner.costs
    costs.record = costs.record_prompt = lambda *_: None

    def ten_requests():
        # The same ten each time, so that the same graphs are alive at the start and at the end.
        rng = random.Random(0)
        prompts = (some_tokens(rng.randint(1, 40), rng.randrange(3)) for _ in range(10))
        streams = [engine.stream(p, max_tokens=6, width=rng.choice([2, 3])) for p in prompts]
        for some in (streams[:5], streams[5:]):
            list(zip(*some, strict=True))

    assert growth(ten_requests, 12, 100) < MIB


@pytest.mark.parametrize("kernels", ["auto", "ggml"])
def test_50_engines_opened_and_closed(kernels, open_engine):
    closed = []

    def cycle():
        with open_engine(kernels=kernels) as engine:
            engine.generate(some_tokens(9), max_tokens=8)
        closed.append(engine)

    assert growth(cycle, 3, 50) < 2 * MIB


def test_a_penalty_window_costs_no_more_than_the_text(engine):
    def start(window):
        streams.append(engine.stream([300], repeat_penalty=1.1, penalty_window=window))
        return [next(streams[-1]).token for _ in range(20)]

    streams = []
    expected = start(64)
    # The whole window would take 64 MiB.
    assert growth(lambda: start(2**24), 0, 1) < 16 * MIB
    assert start(2**24) == expected


LARGE_BLOCK = """
import ctypes, sys
import dflash_gguf as dg

class Heap(ctypes.Structure):
    _fields_ = [("sizes", ctypes.c_size_t * 10)]

engine, mallinfo = dg.Engine(sys.argv[1], threads=1), ctypes.CDLL(None).mallinfo2
mallinfo.restype = Heap
bytearray(30 << 20)
before, block = mallinfo().sizes[4], bytearray(29 << 20)
assert mallinfo().sizes[4] - before >= len(block)
"""


def test_large_blocks_stay_out_of_the_heap(files):
    """Left to itself, glibc puts one there once it has freed another as large."""
    subprocess.run([sys.executable, "-c", LARGE_BLOCK, files[0]], check=True)
