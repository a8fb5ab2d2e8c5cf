"""A target spread over two RPC servers on loopback. docs/runtime.md says how to run this."""

import os
import socket
import subprocess
import time

import pytest

import dflash_gguf as dg
from dflash_gguf.cython_ext.compute import supports_rpc
from support.checkpoints import refused
from support.scripts import Chains, some_tokens

SERVER = os.environ.get("DFLASH_GGUF_RPC_SERVER")
OPTIONS = {"width": 8, "cache_type": "f32", "threads": 1, "context": 512}

pytestmark = pytest.mark.skipif(
    not (SERVER and supports_rpc()), reason="needs a build with RPC, and DFLASH_GGUF_RPC_SERVER"
)


def bound_socket():
    held = socket.socket()
    held.bind(("127.0.0.1", 0))
    return held


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def servers():
    endpoints, processes = [], []
    try:
        for _ in range(2):
            with bound_socket() as held:
                port = held.getsockname()[1]
            command = [SERVER, "--host", "127.0.0.1", "--port", str(port), "--threads", "1"]
            processes.append(subprocess.Popen(command, stdout=subprocess.DEVNULL))
            while not listens(port):
                assert processes[-1].poll() is None, "the server did not start"
                time.sleep(0.05)
            endpoints.append(f"127.0.0.1:{port}")
        yield endpoints
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_the_demo_pair_runs_as_it_does_locally(demo_pair, servers):
    def run(**options):
        with dg.Engine(*demo_pair, **OPTIONS, **options) as engine:
            prompts = ["Solve for y: 4y + 6 = 30.", "Explain why the sky is blue."]
            results = [engine.generate(prompt, max_tokens=32) for prompt in prompts]
        return [(result.tokens, result.stats.round_lengths) for result in results]

    assert run(rpc=servers) == run()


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


def test_an_unreachable_server_is_a_clear_error(open_engine):
    # Bound but not listening, so the port is ours and closed.
    with bound_socket() as held, refused(r"^127\.0\.0\.1:\d+: no RPC server is reachable"):
        open_engine(rpc=[f"127.0.0.1:{held.getsockname()[1]}"])
