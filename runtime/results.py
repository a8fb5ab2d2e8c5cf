"""What a generation gives back."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length", "context", "cancelled"]


@dataclass(frozen=True)
class Stats:
    """How a generation went. The first token comes from the prompt's pass and is in no round."""

    # Tokens committed by each verify pass.
    round_lengths: list[int]
    tokens_per_round: float
    # Wall clock from the first token to the last, all drafting included.
    decode_tokens_per_second: float
    # Over the prompt tokens that were not cached.
    prompt_tokens_per_second: float
    prompt_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class Result:
    """A finished generation. `tokens` includes the one that ended it; `text` does not."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    stats: Stats


@dataclass(frozen=True)
class Chunk:
    """One token and the text that it completes. The last chunk has `result` instead of a token."""

    text: str
    token: int | None = None
    # The token was guessed, and the target agreed.
    from_draft: bool = False
    result: Result | None = None
