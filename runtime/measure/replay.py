"""Recording a target's greedy text with its features, and playing it to a draft."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...cython_ext.block import BlockGraph
from ...cython_ext.sampler import Sampler
from ..options import SamplingParams
from ..proposers.dflash.model import DFlashModel
from ..target.model import LanguageModel
from ..text.job import Job

# A block is scored only if at least this many tokens follow it.
_TAIL = 4
# A token this unlikely is not guessed, and how far below it lies is mostly noise.
_LEAST_LOG_PROBABILITY = math.log(0.01)


@dataclass(frozen=True)
class Recording:
    """A prompt and its answer. Each layer has an output for every token but the last."""

    job: Job
    tokens: list[int]
    outputs: dict[int, NDArray[np.float32]]

    @property
    def prompt_length(self) -> int:
        """Where the answer starts."""
        return len(self.job.prompt)

    def anchors(self, stride: int) -> range:
        """The positions after which a draft is scored."""
        return range(self.prompt_length, len(self.tokens) - _TAIL, stride)

    def features(self, layers: Sequence[int]) -> NDArray[np.float32]:
        """The rows that a draft which captures `layers` would get."""
        return np.concatenate([self.outputs[layer] for layer in layers], axis=1)


def record(target: LanguageModel, layers: Sequence[int], job: Job, limit: int) -> Recording:
    """Answer `job` with at most `limit` tokens. `target` captures `layers`."""
    tokens, rows, slot = job.prompt.copy(), [], target.slots[0]
    sampler = Sampler(target.weights, SamplingParams(), 0, tokens, target.size)
    slot.clear()
    while len(tokens) < len(job.prompt) + limit and not sampler.ended:
        for count in target.feed(slot, tokens[len(slot.tokens) :]):
            rows.append(target.context.features(range(count)))
        sampler.choose(target.context, len(rows[-1]) - 1)
    outputs = np.split(np.concatenate(rows), len(layers), axis=1) if layers else []
    return Recording(job, tokens, dict(zip(layers, outputs, strict=True)))


class Replay:
    """One draft's way through one recording. Anchors must rise."""

    def __init__(
        self, draft: DFlashModel, taps: Sequence[int], text: Recording, width: int, scrambled: bool
    ) -> None:
        self._draft, self._text, self._width = draft, text, width
        self._features = text.features(taps)
        if scrambled:
            order = np.random.default_rng(0).permutation(draft.spec.feature_size)
            self._features = np.ascontiguousarray(self._features[:, order])
        draft.wipe()

    def rounds(self) -> tuple[list[int], list[float]]:
        """The length and the activation peak of each round that decoding would take."""
        lengths, peaks = [], []
        anchor, last = self._text.prompt_length, len(self._text.tokens) - 1
        while anchor < last:
            block, accepted = self._guess(anchor, watch=True)
            lengths.append(min(accepted + 1, last - anchor))
            peaks.append(block.peak())
            anchor += lengths[-1]
        return lengths, peaks

    def scores(self, stride: int) -> list[tuple[float, int]]:
        """At each anchor: the mean log-likelihood of the next tokens, and the guesses accepted."""
        scores = []
        for anchor in self._text.anchors(stride):
            block, accepted = self._guess(anchor, watch=False)
            truth = self._truth(anchor)
            logits = block.logits()[: len(truth)]
            with np.errstate(all="ignore"):
                logits -= logits.max(axis=1, keepdims=True)
                likelihood = logits[range(len(truth)), truth] - np.log(np.exp(logits).sum(axis=1))
            # Unlike maximum, fmax also replaces NaN.
            scores.append((float(np.fmax(likelihood, _LEAST_LOG_PROBABILITY).mean()), accepted))
        return scores

    def _truth(self, anchor: int) -> list[int]:
        """What a round would verify: the same tokens, whether or not the anchor's slot guesses."""
        return self._text.tokens[anchor + 1 : anchor + self._width]

    def _guess(self, anchor: int, watch: bool) -> tuple[BlockGraph, int]:
        cache = self._draft.caches[0]
        cache.append(self._features[cache.end : anchor], range(cache.end, anchor))
        block = self._draft.blocks([cache], self._width, watch=watch)
        guesses = block.propose([self._text.tokens[anchor]], [anchor], 1)[0] or []
        pairs = zip(guesses, self._truth(anchor), strict=False)
        return block, [*(slot[0][0] == token for slot, token in pairs), False].index(False)
