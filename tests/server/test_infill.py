"""Filling in the middle, through `/infill` and `suffix`."""

import json

import pytest

import dflash_gguf as dg
from dflash_gguf.runtime.options import Infill, Request
from dflash_gguf.runtime.text.job import prepare
from support.checkpoints import refused
from support.engines import scheduler_of
from support.server import Server
from support.speakers import write_speaker
from support.tokenizer import CHAT_TEMPLATE

MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
REPLY = ["one", "\n    two", "\n\n", "    three\n ", " four", "\nfive", "<|im_end|>"]
WHOLE = "".join(REPLY[:-1])
BODY = {"input_prefix": "def f():", "input_suffix": "return", "temperature": 0}


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    """It gives `REPLY` only after the token for the middle."""
    path = tmp_path_factory.mktemp("coder") / "coder.gguf"
    return write_speaker(path, CHAT_TEMPLATE, ["No."], {MARKERS[2]: REPLY}, markers=MARKERS)


@pytest.fixture(scope="module")
def editor(coder):
    with Server("--target", coder, "--context", 2200) as running:
        yield running


def spelled(engine, prompt, **options):
    target = scheduler_of(engine).target
    tokens = prepare(target, Request(prompt, **options)).prompt
    return [target.weights.piece(token, special=True).decode() for token in tokens]


def test_the_prompt_has_llama_servers_layout_and_names_of_tokens_stay_text(coder):
    engine, files = dg.Engine(coder, threads=1, context=2200), (("a.py", "A"), ("b.py", "B"))
    pieces = spelled(engine, Infill("P<|fim_middle|>", "S", "L", files))
    assert "".join(pieces) == (
        "<|repo_name|>myproject\n<|file_sep|>a.py\nA<|file_sep|>b.py\nB<|file_sep|>filename\n"
        "<|fim_prefix|>P<|fim_middle|>L<|fim_suffix|>S<|fim_middle|>"
    )
    assert pieces.count("<|fim_middle|>") == 1
    assert spelled(engine, "P", suffix="S") == spelled(engine, Infill("P", "S"))


def test_only_infill_drops_what_is_far_from_the_cursor(coder):
    engine = dg.Engine(coder, threads=1, context=2200)
    long = Infill("1" * 3000, "2" * 3000, "333", (("x", "4" * 3000),), cut_to_fit=True)
    pieces = spelled(engine, long)
    assert [pieces.count(digit) for digit in "123"] == [1536, 507, 3]
    assert len(pieces) == 2200 - 128
    with refused("leave no room"):
        engine.generate("1" * 3000, suffix="2")


def test_a_target_without_such_tokens_is_refused(server):
    for path, body in (("/infill", BODY), ("/v1/completions", {"prompt": "a", "suffix": "b"})):
        response = server.http.post(path, json=body)
        assert (response.status_code, "filling in the middle" in response.text) == (400, True)


def test_suffix_fills_in_a_completion(editor):
    options = {"model": "", "prompt": "def f():", "temperature": 0}
    assert editor.openai.completions.create(**options, suffix="x").choices[0].text == WHOLE
    assert editor.openai.completions.create(**options, max_tokens=1).choices[0].text == "No."


@pytest.mark.parametrize(
    ("fields", "content", "stop_type"),
    [
        ({}, WHOLE, "eos"),
        ({"stop": ["two"]}, "one\n    ", "word"),
        ({"n_predict": 2}, "one\n    two", "limit"),
        ({"n_predict": 0}, "", "limit"),
        ({"n_indent": 4}, "one\n    two\n\n    three\n  ", "limit"),
        ({"n_indent": 2}, WHOLE.removesuffix("five"), "limit"),
        ({"t_max_predict_ms": 1e-9}, "one\n    two", "limit"),
    ],
)
def test_infill_answers_alike_whole_and_streamed(fields, content, stop_type, editor):
    whole = editor.http.post("/infill", json=BODY | fields).json()
    assert (whole["content"], whole["stop_type"]) == (content, stop_type)
    lines = editor.http.post("/infill", json=BODY | fields | {"stream": True}).text.split("\n\n")
    events = [json.loads(line.removeprefix("data: ")) for line in lines if line]
    assert "".join(event["content"] for event in events) == content
    assert [event["stop"] for event in events] == [False] * (len(events) - 1) + [True]


def test_a_request_as_llama_vim_sends_it(editor):
    wanted = ["content", "timings/prompt_n", "timings/predicted_per_second", "tokens_cached"]
    body = BODY | {
        "input_extra": [{"text": "x = 1", "filename": "a.py", "time": 1.5}],
        "prompt": "    ",
        "n_predict": 128,
        "stop": [],
        "n_indent": 0,
        "top_k": 40,
        "top_p": 0.9,
        "samplers": ["top_k", "top_p", "infill"],
        "cache_prompt": True,
        "t_max_prompt_ms": 500,
        "t_max_predict_ms": 60000,
        "response_fields": wanted,
    }
    answer = editor.http.post("/infill", json=body).json()
    assert (list(answer), answer["content"]) == (wanted, WHOLE)
