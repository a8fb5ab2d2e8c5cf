"""The server's part of the surface: routes, request fields, and the keys of answers."""

import json
import tempfile
import typing
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

from dflash_gguf.server.app import _APIS
from support.server import Server
from support.speakers import TOOLS, WEATHER, write_speaker
from support.tokenizer import CHAT_TEMPLATE

_HELLO = [{"role": "user", "content": "Hello"}]
_USAGE = {"include_usage": True, "continuous_usage_stats": True}
_CHOICES = {"return_token_ids": True, "stream_options": _USAGE}
_OPENAI = {
    "/chat/completions": _CHOICES
    | {"messages": _HELLO, "tools": TOOLS, "logprobs": True, "top_logprobs": 1},
    "/completions": _CHOICES | {"prompt": "Hi", "echo": True, "logprobs": 1},
    "/responses": {"input": "Hi", "tools": [{"type": "function", "name": "get_weather"}]},
}
_BODIES = {f"/v1{path}": body for path, body in _OPENAI.items()} | {
    "/v1/messages": {
        "messages": _HELLO,
        "tools": [{"name": "get_weather", "input_schema": WEATHER["parameters"]}],
    },
    "/v1/messages/count_tokens": {"messages": _HELLO},
}
# Its answer has reasoning, text and a call, and so every kind of block and event.
_CALL = json.dumps({"name": "get_weather", "arguments": {}})
_REPLY = ["<think>", "Hm.", "</think>", "Wait.", "<tool_call>", _CALL, "</tool_call>", "<|im_end|>"]
# With the signs of Qwen3's family.
_TEMPLATE = '{# <tool_call> "arguments" #}' + CHAT_TEMPLATE


def http_surface(paths):
    """`paths(value, prefix)` lists the keys in a JSON value."""
    for route, api in _APIS.items():
        yield from _fields(api.body_type, f"field {route} ")
    with tempfile.TemporaryDirectory() as folder:
        target = write_speaker(Path(folder, "speaker.gguf"), _TEMPLATE, _REPLY)
        with Server("--target", target) as server:
            yield from _answers(server.http, paths)


def _fields(kind, path):
    if typing.get_origin(kind) is typing.Literal:
        yield from (f"{path} = {value}" for value in typing.get_args(kind))
    elif typing.get_origin(kind):
        for inner in typing.get_args(kind):
            yield from _fields(inner, path)
    elif isinstance(kind, type) and issubclass(kind, BaseModel):
        for name, field in kind.model_fields.items():
            for alias in getattr(field.validation_alias, "choices", [field.alias or name]):
                yield f"{path}.{alias}"
                yield from _fields(field.annotation, f"{path}.{alias}")


def _answers(http, paths):
    for route in ("/health", "/models", "/v1/models", "/v1/models/speaker"):
        response = http.get(route)
        yield f"route GET {route} {response.status_code}"
        yield from paths(response.json(), f"answer {route} ")
    for route, body in _OPENAI.items():
        yield f"route POST {route} {http.post(route, json=body).status_code}"
    for route, body in _BODIES.items():
        body = body | {"temperature": 0}
        response = http.post(route, json=body)
        yield f"route POST {route} {response.status_code}"
        yield from paths(response.json(), f"answer {route} ")
        yield from paths(http.post(route, json={}).json(), f"error {route} ")
        for line in http.post(route, json=body | {"stream": True}).iter_lines():
            if line.startswith("data: {"):
                data = json.loads(line.removeprefix("data: "))
                yield from paths(data, f"event {route} {data.get('type') or data['object']} ")
    for family in text_string_to_metric_families(http.get("/metrics").text):
        if family.name.startswith("dflash_") and not family.name.endswith("_created"):
            yield f"metric {family.name} {family.type}"
