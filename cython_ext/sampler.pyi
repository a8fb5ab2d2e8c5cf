from collections.abc import Mapping
from typing import Protocol

from llguidance import LLMatcher

from .context import Context, Scores
from .model import Model

class _Options(Protocol):
    @property
    def temperature(self) -> float: ...
    @property
    def top_k(self) -> int: ...
    @property
    def top_p(self) -> float: ...
    @property
    def min_p(self) -> float: ...
    @property
    def repeat_penalty(self) -> float: ...
    @property
    def frequency_penalty(self) -> float: ...
    @property
    def presence_penalty(self) -> float: ...
    @property
    def penalty_window(self) -> int: ...
    @property
    def grammar(self) -> str | None: ...
    @property
    def logit_bias(self) -> Mapping[int, float] | None: ...
    @property
    def logprobs(self) -> int | None: ...

class _Constraint(Protocol):
    matcher: LLMatcher
    def failure(self) -> Exception: ...

class Sampler:
    ended: bool
    logprobs: list[Scores]
    def __init__(
        self,
        model: Model,
        options: _Options,
        seed: int,
        text: list[int],
        max_length: int,
        constraint: _Constraint | None = None,
        min_tokens: int = 0,
    ) -> None: ...
    def close(self) -> None: ...
    def choose(self, context: Context, row: int) -> int: ...
