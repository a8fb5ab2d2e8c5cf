"""Targets that give set replies, and the chat templates of real models."""

import sys
from pathlib import Path

import numpy as np
import pytest

from .targets import VOCAB, Model, Sizes
from .tokenizer import add_tokenizer, pieces

REAL_TEMPLATES = {
    "qwen3": "Qwen-Qwen3-0.6B",
    "qwen2.5": "Qwen-Qwen2.5-7B-Instruct",
    "qwen3.5": "Qwen3.5-4B",
    "qwen3-coder": "Qwen3-Coder",
    "gpt-oss": "openai-gpt-oss-120b",
    "gemma4": "google-gemma-4-31B-it",
    "llama3.1": "meta-llama-Llama-3.1-8B-Instruct",
    "llama3.2": "meta-llama-Llama-3.2-3B-Instruct",
    "lfm2": "LFM2-8B-A1B",
    "lfm2.5": "LFM2.5-8B-A1B",
    "smollm3": "HuggingFaceTB-SmolLM3-3B",
}
# gpt-oss's special tokens.
HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"]
WEATHER = {
    "name": "get_weather",
    "description": "The weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "maxLength": 20},
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
        },
        "required": ["city"],
    },
}
TOOLS = [{"type": "function", "function": WEATHER}]


def real_template(name):
    path = Path(sys.prefix, "share", "chat-templates", f"{REAL_TEMPLATES[name]}.jinja")
    if not path.exists():
        pytest.skip("`make test` fetches the real templates")
    return path.read_text()


def write_speaker(path, template, reply, after=None, markers=(), keys=None):
    """A target that says the tokens of `reply`, whatever it is asked. No token may come twice.

    `after` maps a prompt's last token to another reply. `markers` are further tokens.
    """
    return _Speaker(template, {None: reply, **(after or {})}, markers, keys or {}).write(path)


class _Speaker(Model):
    """Its layers add nothing, so the next token depends on the last alone."""

    def __init__(self, template, replies, markers, keys):
        super().__init__("llama", Sizes(hidden=64, layers=1, ffn=64))
        self.template, self.keys = template, keys
        self.follows = {
            before: token
            for start, reply in replies.items()
            for before, token in zip([start, *reply], reply, strict=False)
        }
        usual = set(pieces(VOCAB))
        said = dict.fromkeys([*self.follows.values(), *markers])
        self.extra = [text for text in said if text.encode() not in usual]

    def add_tokenizer(self, writer, vocab):
        add_tokenizer(writer, vocab, self.extra, self.template)
        for key, value in self.keys.items():
            adders = {float: writer.add_float32, int: writer.add_int32, str: writer.add_string}
            adders[type(value)](key, value)

    def tensors(self, vocab, tied):
        texts = [*pieces(vocab - len(self.extra)), *map(str.encode, self.extra)]
        tensors = super().tensors(vocab, tied)
        for name in ("blk.0.attn_output.weight", "blk.0.ffn_down.weight", "output.weight"):
            tensors[name] *= 0
        tensors["output_norm.weight"] = np.ones(self.hidden)
        axes = np.eye(self.hidden)
        tensors["token_embd.weight"][:] = axes[0]
        for axis, (before, token) in zip(axes, self.follows.items(), strict=False):
            if before is not None:
                tensors["token_embd.weight"][texts.index(before.encode())] = axis
            tensors["output.weight"][texts.index(token.encode())] += 3 * axis
        return tensors
