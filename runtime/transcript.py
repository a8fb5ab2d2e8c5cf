"""A generation's output as it grows: its text, why it ends, and its timing."""

import time

from .options import Request
from .results import Chunk, FinishReason, Result, Stats
from .text_stream import TextStream


class Transcript:
    """`room` is how many tokens the context has left after the prompt."""

    def __init__(self, request: Request, prompt_length: int, room: int) -> None:
        self.finish_reason: FinishReason | None = None
        self._stream = TextStream(request.stop)
        self._limit = min(request.max_tokens or room, room)
        self._at_limit: FinishReason = "length" if self._limit == request.max_tokens else "context"
        self._prompt_length, self._cached = prompt_length, 0
        self._parts: list[str] = []
        self._tokens: list[int] = []
        self._rounds: list[int] = []
        self._started = self._first = self._last = 0.0

    @property
    def wanted(self) -> int:
        """How many more tokens may come."""
        return self._limit - len(self._tokens)

    def begin(self, cached: int) -> None:
        """The prompt starts to run, after `cached` tokens that need not."""
        self._cached, self._started = cached, time.perf_counter()

    def add(self, tokens: list[int], pieces: list[bytes | None], guessed: int) -> list[Chunk]:
        """Take a pass's tokens, the first `guessed` of them guessed. A None piece ends the text."""
        self._last = time.perf_counter()
        first = not self._tokens
        chunks: list[Chunk] = []
        for token, piece in zip(tokens, pieces, strict=True):
            self._parts.append(self._stream.push(piece or b""))
            self._tokens.append(token)
            chunks.append(Chunk(self._parts[-1], token, len(chunks) < guessed))
            if piece is None or self._stream.stopped:
                self.finish_reason = "stop"
                break
        if first:
            self._first = self._last
        else:
            self._rounds.append(len(chunks))
        if not self.finish_reason and not self.wanted:
            self.finish_reason = self._at_limit
        return chunks

    def close(self) -> Chunk:
        """The last chunk. A text that found no other reason to end was cancelled."""
        rest, decoded = self._stream.flush(), sum(self._rounds)
        read = self._prompt_length - self._cached
        stats = Stats(
            round_lengths=self._rounds,
            tokens_per_round=decoded / len(self._rounds) if decoded else 0.0,
            decode_tokens_per_second=decoded / (self._last - self._first) if decoded else 0.0,
            prompt_tokens_per_second=read / (self._first - self._started) if self._tokens else 0.0,
            prompt_tokens=self._prompt_length,
            cached_tokens=self._cached,
        )
        text = "".join(self._parts) + rest
        return Chunk(
            rest, result=Result(text, self._tokens, self.finish_reason or "cancelled", stats)
        )
