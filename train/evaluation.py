"""How many tokens a round the draft would give on recorded answers."""

from itertools import islice

import numpy as np
from torch.nn import functional as F

from .dataset import Spans
from .model import DraftNetwork, Weights

# The whole head is scored, for so many block positions at a time.
_ROWS = 512


def accepted_guesses(
    draft: DraftNetwork, weights: Weights, spans: Spans, text: np.void
) -> list[int]:
    """For each anchor of a text, how many of its guesses the target would accept."""
    accepted: list[int] = []
    in_order = spans.in_order(text)
    while some := list(islice(in_order, max(_ROWS // (spans.anchors * spans.block_size), 1))):
        batch = draft.batch(spans.read(some))
        # On a CPU, `argmax` takes four times as long.
        guesses = F.linear(draft.hidden(weights, batch), draft.head).max(-1).indices
        right = (guesses == batch.tokens) & batch.known
        accepted += right.cumprod(-1).sum(-1).flatten().tolist()
    return accepted[: text["end"] - 1 - text["answer"]]


def round_lengths(accepted: list[int]) -> list[int]:
    """The tokens of each round, as greedy decoding with the whole block would commit them."""
    lengths, anchor = [], 0
    while anchor < len(accepted):
        lengths.append(min(accepted[anchor] + 1, len(accepted) - anchor))
        anchor += lengths[-1]
    return lengths


def tokens_per_round(draft: DraftNetwork, weights: Weights, spans: Spans) -> float:
    """Over all the texts of `spans`."""
    texts = spans.recording.texts
    rounds = [round_lengths(accepted_guesses(draft, weights, spans, text)) for text in texts]
    return sum(map(sum, rounds)) / sum(map(len, rounds))
