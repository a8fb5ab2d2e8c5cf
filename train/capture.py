"""Taking a text's features from the passes that write it."""

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from ..cython_ext.context import Context, Scores
from ..cython_ext.quantize import recode
from ..formats.errors import NativeError
from ..runtime.proposers.protocol import DraftBudget, Proposal, Proposer
from ..runtime.sequence import Sequence
from ..runtime.target.slot import Slot
from .shards import CHOICES, Text

_LARGEST_FEATURE = 1e30


class Capture(Proposer):
    """It stands where a draft would, and guesses nothing.

    Of a prompt it keeps the last `window` rows, since a draft sees no more.
    """

    def __init__(self, context: Context, slots: int, window: int) -> None:
        self._context, self._window = context, window
        # For each slot, by position. Texts that start alike share their rows.
        self._features: list[dict[int, NDArray[np.uint16]]] = [{} for _ in range(slots)]
        self._choices: list[dict[int, Scores]] = [{} for _ in range(slots)]

    def propose(self, sequences: list[Sequence], budget: DraftBudget) -> Proposal:
        return Proposal()

    def accept(self, sequence: Sequence, rows: range) -> None:
        assert sequence.slot
        slot, end = sequence.slot.index, sequence.cached + len(rows)
        if rows := rows[max(sequence.prompt_length - self._window - sequence.cached, 0) :]:
            features = _as_bfloat16(self._context.features(rows))
            self._features[slot].update(zip(range(end - len(rows), end), features, strict=True))
        if end >= sequence.prompt_length:
            self._choices[slot][end] = self._context.logprobs(rows[-1], 0, CHOICES)[1:]

    def fork(self, source: Slot, slot: Slot) -> None:
        self._features[slot.index] = self._features[source.index].copy()

    def rewind(self, slot: Slot, length: int) -> int:
        kept = self._features[slot.index].items()
        self._features[slot.index] = {at: row for at, row in kept if at < length}
        self._choices[slot.index] = {}
        return length

    def text_of(self, sequence: Sequence, number: int) -> Text | None:
        """What a sequence has written. None if that teaches nothing, or it has no slot."""
        if not sequence.slot:
            return None
        features, choices = self._features[sequence.slot.index], self._choices[sequence.slot.index]
        answer, end = sequence.prompt_length, len(sequence.tokens)
        # After a failed pass the text is read again, and its choices are lost.
        if end - answer < 2 or any(at not in choices for at in range(answer, end)):
            return None
        start = answer
        while start > answer - self._window and start - 1 in features:
            start -= 1
        rows = [features[at] for at in range(start, end - 1)]
        scores = np.zeros((end - start, CHOICES, 2))
        scores[answer - start :] = [choices[at] for at in range(answer, end)]
        tensors = {
            "tokens": np.array(sequence.tokens[start:], np.int32),
            # The last token has not been through the target.
            "features": np.stack([*rows, np.zeros_like(rows[0])]),
            "choices": scores[..., 0].astype(np.int32),
            "logprobs": scores[..., 1].clip(-1e4).astype(np.float16),
        }
        return Text(number, answer - start, tensors)


def _as_bfloat16(features: NDArray[np.float32]) -> NDArray[np.uint16]:
    try:
        rows = recode(
            features.view(np.uint8), Type.F32, Type.BF16, features.shape[1], _LARGEST_FEATURE
        )
    except OverflowError:
        raise NativeError("its hidden states are not finite") from None
    return rows.view(np.uint16)
