"""What a generation gives back."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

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
    # Of the guesses that the target verified.
    accepted_guesses: int = 0
    rejected_guesses: int = 0


@dataclass(frozen=True)
class ToolCall:
    """A call that the model asks for. Its result goes back in a message with this `id`."""

    id: str
    name: str
    arguments: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        """As it stands in a message of OpenAI's API."""
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True)
class Logprob:
    """A token's log probability in the target, before any option has changed it."""

    token: int
    text: str
    logprob: float
    # The likeliest tokens in its place.
    top: list["Logprob"] = field(default_factory=list)


@dataclass(frozen=True)
class Result:
    """A finished generation. `tokens` includes the one that ended it; `text` does not."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    stats: Stats
    # The parts of `text`.
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    # From the prompt's second token on, since nothing predicts the first.
    prompt_logprobs: list[Logprob] = field(default_factory=list)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message, for the next turn."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.to_dict() for call in self.tool_calls]
        return message

    def to_dict(self) -> dict[str, Any]:
        """What `run --json` prints."""
        return asdict(self)


@dataclass(frozen=True)
class Chunk:
    """One token and the text that it completes. The last chunk has `result` instead of a token."""

    text: str
    token: int | None = None
    # The token was guessed, and the target agreed.
    from_draft: bool = False
    result: Result | None = None
    # What it adds to the parts. They lag behind `text` while a marker or a call is open.
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list, hash=False)
    logprob: Logprob | None = field(default=None, hash=False)
