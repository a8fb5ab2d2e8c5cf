"""A target that a draft can learn in seconds, and recordings of it."""

import itertools
import json
import random
from pathlib import Path

from dflash_gguf.train.dataset import Recording
from dflash_gguf.train.inputs import open_inputs
from dflash_gguf.train.options import TrainingArgs
from dflash_gguf.train.recorder import Recorder, recording_config
from dflash_gguf.train.shards import encode_shard

from .targets import HIDDEN, LAYERS, Model, Sizes

QUICK = {"threads": 1, "max_tokens": 48}
QUICK_FLAGS = ("--threads", 1, "--max-tokens", 48)


class Forgetful(Model):
    """Its next token depends mostly on the last one."""

    def attention(self):
        tensors = super().attention()
        return tensors | {"attn_output": 0.05 * tensors["attn_output"]}


def write_learnable(path, seed=0):
    return Forgetful("llama", Sizes(HIDDEN, LAYERS, 2 * HIDDEN), seed).write(path)


def some_prompts(count, words=6):
    rng = random.Random(0)
    return [
        " ".join("".join(rng.choices("abcdefgh", k=4)) for _ in range(words)) for _ in range(count)
    ]


def write_prompts(path, prompts):
    Path(path).write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return path


def recorded(target, count, taps=(0, 2), window=16, first=0, **options):
    """The texts that a recorder has made by the time that `count` have ended, by number."""
    inputs = open_inputs(TrainingArgs(target, "unused", **QUICK | options))
    recorder = Recorder(
        inputs.target, recording_config(inputs.target, inputs.engine, 512), taps, window
    )
    texts = {}
    for text in recorder.texts(inputs.source, itertools.count(first), lambda: len(texts) < count):
        texts[text.number] = text
    recorder.close()
    return texts


def as_recording(folder, texts, shards=2):
    paths = [folder / f"{at}.safetensors" for at in range(shards)]
    for at, path in enumerate(paths):
        path.write_bytes(encode_shard(list(texts.values())[at::shards]))
    return Recording.of(paths)
