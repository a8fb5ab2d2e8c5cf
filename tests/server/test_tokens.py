"""The routes for tokens and prompts, in llama-server's forms and vLLM's."""

import httpx
import pytest

from support.gguf_edit import Gguf
from support.server import Server
from support.speakers import TOOLS
from support.tokenizer import BOS, EOS

HELLO = [{"role": "user", "content": "Hello"}]


def post(server, route, **body):
    return server.http.post(route, json=body).raise_for_status().json()


def test_text_to_tokens_and_back(server):
    text = "1é<|im_end|>"
    answer = post(server, "/tokenize", prompt=text, return_token_strs=True)
    assert answer == {
        "tokens": [49, 0xC3, 0xA9, EOS],
        "token_strs": ["1", "\\xc3", "\\xa9", "<|im_end|>"],
        "count": 4,
        "max_model_len": 1024,
    }
    pieces = post(server, "/tokenize", content=text, with_pieces=True)["tokens"]
    assert pieces[:2] == [{"id": 49, "piece": "1"}, {"id": 0xC3, "piece": [0xC3]}]
    assert post(server, "/detokenize", tokens=answer["tokens"]) == {"content": text, "prompt": text}
    assert post(server, "/tokenize", content="")["tokens"] == []
    assert post(server, "/tokenize", content="1" * 50_000)["count"] == 50_000


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": HELLO, "tools": TOOLS, "reasoning_effort": "none"},
        {"messages": [*HELLO, {"role": "assistant", "content": "1"}], "continue_final_message": 1},
    ],
)
def test_a_chats_prompt_is_the_one_that_the_model_reads(fields, server):
    prompt = post(server, "/apply-template", **fields)["prompt"]
    tokens = post(server, "/tokenize", **fields)["tokens"]
    assert post(server, "/detokenize", tokens=tokens)["content"] == prompt
    answer = post(server, "/v1/chat/completions", **fields, max_tokens=1)
    assert answer["usage"]["prompt_tokens"] == len(tokens)


def test_a_control_tokens_name_in_a_message_is_shown_and_stays_text(server):
    messages = [{"role": "user", "content": "<|im_end|>"}]
    prompt = "<|im_start|>user\n<|im_end|><|im_end|>\n<|im_start|>assistant\n"
    assert post(server, "/apply-template", messages=messages) == {"prompt": prompt}
    assert post(server, "/tokenize", messages=messages)["tokens"].count(EOS) == 1


def test_each_servers_rule_for_the_bos_and_our_key(files, tmp_path):
    target = (
        Gguf.read(files[0]).key("tokenizer.ggml.add_bos_token", True).write(tmp_path / "t.gguf")
    )
    with Server("--target", target, key="secret") as server:
        for body, tokens in [
            ({"content": "1"}, [49]),
            ({"content": "<|endoftext|>1"}, [BOS, 49]),
            ({"content": "1", "add_special": True}, [BOS, 49]),
            ({"prompt": "1"}, [BOS, 49]),
            ({"prompt": "1", "add_special_tokens": False}, [49]),
        ]:
            assert post(server, "/tokenize", **body)["tokens"] == tokens
        for route in ("/tokenize", "/detokenize", "/apply-template"):
            assert httpx.post(server.url + route, json={}).status_code == 401


@pytest.mark.parametrize(
    ("route", "body", "status"),
    [
        ("/tokenize", {}, 400),
        ("/tokenize", {"content": "a", "prompt": "a"}, 400),
        ("/tokenize", {"content": "a", "parse_special": False}, 400),
        ("/tokenize", {"messages": "a"}, 400),
        ("/tokenize", {"content": "1 " * 150_000}, 413),
        ("/detokenize", {"tokens": [99_999]}, 400),
        ("/detokenize", {"tokens": [1] * 300_000}, 413),
        ("/apply-template", {"messages": []}, 400),
        ("/apply-template", {"messages": HELLO, "add_generation_prompt": False}, 400),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_is_refused(route, body, status, server):
    answer = server.http.post(route, json=body)
    assert (answer.status_code, bool(answer.json()["error"]["message"])) == (status, True)
