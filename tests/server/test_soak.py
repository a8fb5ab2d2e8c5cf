"""2,000 requests, many of them bad, against a server whose queue is too short."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from support.server import Server, wait_for
from support.speakers import TOOLS

QUESTIONS = [[{"role": "user", "content": f"Question {n}. " * (1 + n % 5)}] for n in range(20)]
SAMPLING = {"temperature": 0.9, "top_k": 30, "top_p": 1.0, "min_p": 0.0, "seed": 1, "max_tokens": 8}
CALL = {"id": "a", "function": {"name": "f", "arguments": "{}"}}
TURNS = [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "tool_call_id": "a"}]
USE = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
FORM = {"type": "json_schema", "schema": {"type": "string"}}
# Sound bodies, for `spoil`.
BODIES = {
    "/v1/chat/completions": {
        "messages": QUESTIONS[0] + TURNS,
        "tools": TOOLS,
        "tool_choice": "auto",
    },
    "/v1/completions": {"prompt": [[70, 71]], "echo": True, "logprobs": 1, "logit_bias": {"5": 1}},
    "/v1/responses": {"input": QUESTIONS[0], "max_output_tokens": 3, "text": {"format": FORM}},
    "/v1/messages": {
        "messages": [{"role": "assistant", "content": [USE]}],
        "stop_sequences": ["a"],
    },
}
JUNK = [
    None,
    True,
    -1,
    2**70,
    1e308,
    float("nan"),
    "",
    "\ud800",
    "\0",
    [],
    [[]],
    [None],
    {},
    {"": 0},
]


def spoil(value, rng):
    """`value` with one thing in it replaced by junk."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
        return rng.choice(JUNK)
    copy, key = (
        value.copy(),
        rng.choice(list(value) if isinstance(value, dict) else range(len(value))),
    )
    copy[key] = spoil(value[key], rng)
    return copy


def content_of(response, stream):
    if not stream:
        return response.json()["choices"][0]["message"]["content"]
    *events, done = [line.removeprefix("data: ") for line in response.text.split("\n\n")[:-1]]
    assert done == "[DONE]"
    return "".join(json.loads(e)["choices"][0]["delta"]["content"] for e in events if e != ":")


def test_a_soak_ends_with_right_answers_and_flat_memory(files, library):
    expected = [library.generate(question, **SAMPLING).text for question in QUESTIONS]

    def request(seed):
        rng, path = random.Random(seed), "/v1/chat/completions"
        kind = rng.choice(["sound", "sound", "spoilt", "spoilt", "cut", "oversized", "leaves"])
        number, stream = rng.randrange(len(QUESTIONS)), rng.random() < 0.5
        body = {"messages": QUESTIONS[number], "stream": stream} | SAMPLING
        if kind == "leaves":
            with server.connect(path, body | {"max_tokens": None}) as client:
                return kind, stream and seed % 2 and bool(client.recv(1))
        if kind == "spoilt":
            path = rng.choice(list(BODIES))
            body = spoil(body | BODIES[path], rng)
        if kind == "oversized":
            body["messages"] = [{"role": "user", "content": "1 " * rng.choice([300, 50_000])}]
        data = json.dumps(body)
        response = server.http.post(
            path, content=data[: rng.randrange(40) if kind == "cut" else None]
        )
        if response.status_code != 200:
            assert response.json()["error"]["message"]
        elif kind == "sound":
            assert content_of(response, stream) == expected[number]
        return kind, response.status_code

    flags = ["--target", files[0], "--draft", files[1], "--context", 512, "--parallel", 2]
    # So that the draft runs in every round, though it is never right.
    flags += ["--width", 4]
    outcomes, memory = Counter(), []
    with Server(*flags, "--queue", 2) as server, ThreadPoolExecutor(6) as pool:
        for start in range(0, 2000, 500):
            outcomes.update(pool.map(request, range(start, start + 500)))
            wait_for(lambda: server.metric("dflash_running") + server.metric("dflash_waiting") == 0)
            memory.append(server.metric("process_resident_memory_bytes") / 2**20)
        assert not server.logged(" 500 The server") and server.logged(" 499 ")
    assert {status for kind, status in outcomes if kind != "leaves"} == {200, 400, 429}
    assert outcomes["sound", 200] > 100
    assert not (outcomes["sound", 400] or outcomes["oversized", 200] or outcomes["cut", 200])
    assert memory[-1] - memory[0] < 12, memory
