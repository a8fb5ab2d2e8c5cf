"""A target spread over two workers on loopback."""

import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest

import dflash_gguf as dg
from dflash_gguf.cython_ext.compute import supports_rpc
from support.checkpoints import refused
from support.commands import PATIENCE, PROGRAM, assert_one_error, invoke
from support.heads import HEADS, recorded_steps, write_head_pair
from support.scripts import Chains, some_tokens

OPTIONS = {"width": 8, "cache_type": "f32", "threads": 1, "context": 512}

pytestmark = pytest.mark.skipif(not supports_rpc(), reason="built with GGML_RPC=OFF")


def bound_socket():
    held = socket.socket()
    held.bind(("127.0.0.1", 0))
    return held


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def worker():
    command = [*PROGRAM, "worker", "--port", "0", "--threads", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            endpoint = process.stderr.readline().split()[-1]
            while not listens(int(endpoint.split(":")[1])):
                assert process.poll() is None, "the worker did not start"
                time.sleep(0.05)
            yield process, endpoint
        finally:
            process.kill()


@pytest.fixture(scope="module")
def servers():
    with worker() as (_, first), worker() as (_, second):
        yield [first, second]


def test_ctrl_c_ends_a_worker():
    with worker() as (process, _):
        process.send_signal(signal.SIGINT)
        assert (process.wait(30), process.stderr.read()) == (-signal.SIGINT, "")


def test_a_worker_names_a_port_that_is_taken_or_a_device_that_is_missing():
    with socket.create_server(("127.0.0.1", 0)) as held:
        assert_one_error(invoke("worker", "--port", held.getsockname()[1]), "cannot listen there")
    assert_one_error(invoke("worker", "--port", 0, "--device", "TPU9"), "has no 'TPU9'")


@pytest.mark.parametrize("architecture", ["gemma4", "qwen35"])
def test_a_prompt_cache_restores_cells_on_workers(architecture, servers, pair, tmp_path):
    def result():
        options = OPTIONS | {"rpc": servers, "prompt_cache": tmp_path}
        with dg.Engine(*pair(architecture), **options) as engine:
            return engine.generate(some_tokens(150), max_tokens=12)

    first, second = result(), result()
    assert (first.stats.cached_tokens, second.tokens) == (0, first.tokens)
    assert second.stats.cached_tokens >= 128


@pytest.mark.parametrize("kind", HEADS)
def test_a_head_guesses_as_it_does_locally(kind, servers, tmp_path):
    files = write_head_pair(tmp_path, kind)

    def logits(**options):
        with dg.Engine(*files, **OPTIONS, **options) as engine, recorded_steps() as steps:
            engine.generate(some_tokens(80), max_tokens=9, width=3)
        return np.array([step.logits for step in steps])

    local = logits(kernels="ggml")
    assert len(local) > 9
    np.testing.assert_allclose(logits(rpc=servers), local, atol=0.02)


def test_the_demo_pair_runs_as_it_does_locally(quantised_demo_pair, servers):
    def run(**options):
        with dg.Engine(*quantised_demo_pair, **OPTIONS, **options) as engine:
            prompts = ["Solve for y: 4y + 6 = 30.", "Explain why the sky is blue."]
            results = [engine.generate(prompt, max_tokens=20) for prompt in prompts]
        return [(result.tokens, result.stats.round_lengths) for result in results]

    assert run(rpc=servers) == run(kernels="ggml")


@pytest.mark.parametrize(
    ("architecture", "case"),
    [
        ("llama", "last_layer"),
        ("qwen2", "dflash2"),
        ("qwen35", "dspark_reduced"),
        ("qwen3next", "dspark_rnn_confidence"),
        ("gpt-oss", "laguna"),
    ],
)
def test_generated_pairs_guess_and_roll_back_alike(architecture, case, open_engine, servers):
    prompt = some_tokens(20)
    truth = open_engine(architecture, None, **OPTIONS).generate(prompt, max_tokens=40).tokens
    guesses = []
    for rpc in (servers, ()):
        with open_engine(architecture, case, rpc=rpc, **OPTIONS) as engine:
            plan = Chains(prompt + truth).install(engine)
            assert engine.generate(prompt, max_tokens=40).tokens == truth
        guesses.append([token for token, _ in plan.guesses])
    assert guesses[0] == guesses[1]


@pytest.mark.parametrize("gpu_layers", [None, 2])
def test_auto_and_a_second_engine_on_the_same_servers(gpu_layers, open_engine, servers):
    prompt, options = some_tokens(7) * 9, OPTIONS | {"width": "auto"}
    engines = [
        open_engine(rpc=rpc, gpu_layers=gpu_layers, **options) for rpc in (servers, servers[::-1])
    ]
    streams = [engine.stream(prompt, max_tokens=40) for engine in engines * 2]
    *_, last = zip(*streams, strict=True)
    truth = open_engine(**options).generate(prompt, max_tokens=40).tokens
    assert [chunk.result.tokens for chunk in last] == [truth] * 4


def test_closing_one_engine_leaves_another_running(open_engine, servers):
    plain, prompt = open_engine(case=None, rpc=servers, **OPTIONS), some_tokens(5)
    truth = plain.generate(prompt, max_tokens=9).tokens
    chunks = []
    for chunk in plain.stream(prompt, max_tokens=9):
        chunks.append(chunk)
        open_engine(rpc=servers, **OPTIONS).close()
    assert chunks[-1].result.tokens == truth


FORK = """
import os, sys
import dflash_gguf as dg

engine = dg.Engine(sys.argv[1], rpc=[sys.argv[2]], threads=1, width=1)
before = engine.generate([300], max_tokens=9).tokens
if not os.fork():
    try:
        engine.generate([301], max_tokens=9)
    except dg.DFlashError as error:
        print(error)
    sys.exit()
assert os.wait()[1] == 0
assert engine.generate([300], max_tokens=9).tokens == before
"""


def test_a_forked_child_neither_uses_nor_frees_its_parents_devices(pair):
    with worker() as (_, endpoint):
        command = [sys.executable, "-c", FORK, pair()[0], endpoint]
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    assert "stayed with the parent" in done.stdout


def test_an_unreachable_server_is_a_clear_error(open_engine):
    # Bound but not listening, so the port is ours and closed.
    with bound_socket() as held, refused(r"^127\.0\.0\.1:\d+: no RPC server is reachable"):
        open_engine(rpc=[f"127.0.0.1:{held.getsockname()[1]}"])
