"""Heads with seeded weights for the generated targets, in the layouts that llama.cpp writes."""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np

from dflash_gguf.runtime.proposers.heads.base import HeadProposer

from .gguf_edit import Gguf
from .targets import HIDDEN, LAYERS, VOCAB, Model, Sizes, write_target

# For each kind, the architecture of its target and how many MTP layers that has.
HEADS = {
    "inside": ("qwen35", 1),
    "own file": ("qwen3next", 1),
    "several layers": ("step35", 3),
    "assistant": ("gemma4", 0),
    "eagle3": ("llama", 0),
}


def write_head_pair(folder, kind, architecture=None, vocab=VOCAB):
    """A target and a head for it. One inside the target has the target's path."""
    usual, layers = HEADS[kind]
    target = write_target(
        folder / "target.gguf", architecture or usual, mtp_layers=layers, vocab=vocab
    )
    if kind == "own file":
        head = head_alone(target).write(folder / "mtp-head.gguf")
        return without_head(target).write(target), head
    if kind == "assistant":
        return target, Assistant().write(folder / "mtp-assistant.gguf", vocab, tied=True)
    if kind == "eagle3":
        return target, Eagle().write(folder / "eagle3-head.gguf", vocab)
    return target, target


def head_alone(target):
    """As the converter's --mtp writes it."""
    file = Gguf.read(target)
    return file.drop(*(name for name in file.tensors if 0 <= _block(name) < LAYERS))


def without_head(target):
    """Its keys still declare the head."""
    file = Gguf.read(target)
    return file.drop(*(name for name in file.tensors if _block(name) >= LAYERS))


def _block(name):
    return int(name.split(".")[1]) if name.startswith("blk.") else -1


class Assistant(Model):
    def __init__(self, target_hidden=HIDDEN, **sizes):
        super().__init__("gemma4-assistant", Sizes(hidden=32, layers=2, ffn=64, **sizes), seed=1)
        self.target_hidden = target_hidden

    def add_hyperparameters(self, writer):
        super().add_hyperparameters(writer)
        writer.add_nextn_predict_layers(self.sizes.layers)
        writer.add_uint32("gemma4-assistant.embedding_length_out", self.target_hidden)

    def tensors(self, vocab, tied):
        own = super().tensors(vocab, tied)
        tensors = {n: t for n, t in own.items() if ".attn_k" not in n and ".attn_v" not in n}
        for layer in range(self.sizes.layers):
            tensors[f"blk.{layer}.layer_output_scale.weight"] = np.ones(1)
        return tensors | {
            "nextn.pre_projection.weight": self.matrix(self.hidden, 2 * self.target_hidden),
            "nextn.post_projection.weight": self.matrix(self.target_hidden, self.hidden),
        }


class Eagle(Model):
    """It borrows the embedding. Unless it scores only `listed` tokens, it borrows the head too."""

    def __init__(self, inputs=(1, 2, 3), listed=0, hidden=HIDDEN):
        super().__init__("eagle3", Sizes(hidden=hidden, layers=1, ffn=96), seed=1)
        self.inputs, self.listed = inputs, listed

    def add_hyperparameters(self, writer):
        super().add_hyperparameters(writer)
        writer.add_array("eagle3.target_layers", self.inputs)
        writer.add_uint32("eagle3.target_hidden_size", HIDDEN)

    def tensors(self, vocab, tied):
        tensors = super().tensors(vocab, tied)
        del tensors["token_embd.weight"], tensors["output.weight"]
        for name in (f"blk.0.attn_{part}.weight" for part in "qkv"):
            tensors[name] = self.matrix(len(tensors[name]), 2 * self.hidden)
        tensors["blk.0.attn_norm_2.weight"] = self.norm()
        tensors["fc.weight"] = self.matrix(self.hidden, 3 * HIDDEN)
        if self.listed:
            tensors["output.weight"] = self.matrix(self.listed, self.hidden)
            tensors["d2t"] = np.arange(vocab - self.listed, vocab)
        return tensors


@dataclass(frozen=True)
class Step:
    """A head's logits after a text and some guesses. `ids` are the tokens that it scored."""

    text: tuple
    path: tuple
    ids: np.ndarray
    logits: np.ndarray


@contextmanager
def recorded_steps():
    """Yields a list that gets every `Step` of any head."""
    seen, choices = [], HeadProposer.choices

    def spy(self, chain, logits, shortlist):
        ids = np.arange(len(logits), dtype=np.int32)
        ids = shortlist.ids(ids) if shortlist else ids
        seen.append(Step(tuple(chain.sequence.tokens), chain.path, ids, logits[ids]))
        return choices(self, chain, logits, shortlist)

    with mock.patch.object(HeadProposer, "choices", spy):
        yield seen
