import json

import pytest

import dflash_gguf as dg
from support.server import Server
from support.speakers import real_template, write_speaker


@pytest.fixture(scope="session")
def library(files):
    with dg.Engine(files[0], threads=1, width=1) as engine:
        yield engine


@pytest.fixture(scope="session")
def server(files):
    with Server("--target", files[0], "--draft", files[1], "--context", 1024) as running:
        yield running


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    """A server whose model reasons and calls two tools, and answers once it has their results."""
    calls = [{"name": "get_weather", "arguments": {"city": city}} for city in ("Oslo", "Lima")]
    reply = ["<think>", "Look", " it up.", "</think>", "One", " moment.", "<tool_call>"]
    reply += [json.dumps(calls[0]), "</tool_call>", f"\n<tool_call>{json.dumps(calls[1])}"]
    # The prompt ends in ! only if all of the last turn has come back.
    template = real_template("qwen3") + (
        "{% if messages | length > 3 and messages[-3].reasoning_content == 'Look it up.' "
        "and messages[-3].content == 'One moment.' and messages[-1].content == 'rain' "
        "and messages[-3].tool_calls[1].function.arguments.city == 'Lima' %}!{% endif %}"
    )
    path = tmp_path_factory.mktemp("agent") / "agent.gguf"
    after = {"!": ["Sun", " and rain.", "<|im_end|>"]}
    write_speaker(path, template, [*reply, "\n</tool_call>", "<|im_end|>"], after)
    with Server("--target", path) as running:
        yield running
