"""A generation's output as its reader sees it grow: its text, why it ends, and its timing."""

from ...cython_ext.model import Model
from ..core.sequence import Sequence, Update
from ..results import Chunk, FinishReason, Result, Stats
from .detokenizer import Detokenizer


class OutputBuilder:
    """Turns one sequence's updates into chunks. It alone knows of stop strings."""

    def __init__(self, sequence: Sequence, detokenizer: Detokenizer) -> None:
        self.finish_reason: FinishReason | None = None
        self._sequence = sequence
        self._detokenizer = detokenizer
        self._parts: list[str] = []
        self._tokens: list[int] = []
        self._rounds: list[int] = []
        self._first = self._last = 0.0

    @property
    def begun(self) -> bool:
        """Whether the answer has a token yet."""
        return bool(self._tokens)

    def add(self, update: Update, model: Model) -> list[Chunk]:
        """A chunk for each new token, up to the one that ends the text."""
        sequence, begun = self._sequence, self.begun
        chunks: list[Chunk] = []
        for token in sequence.tokens[sequence.prompt_length + len(self._tokens) : update.length]:
            ends = model.ends_text(token)
            self._parts.append(self._detokenizer.push(b"" if ends else model.piece(token)))
            self._tokens.append(token)
            chunks.append(Chunk(self._parts[-1], token, len(chunks) < update.guessed))
            if ends or self._detokenizer.stopped:
                self.finish_reason = "stop"
                break
        if chunks:
            self._last = update.time
            if begun:
                self._rounds.append(len(chunks))
            else:
                self._first = update.time
        if not self.finish_reason and update.length == sequence.max_length:
            asked = len(self._tokens) == sequence.params.max_tokens
            self.finish_reason = "length" if asked else "context"
        return chunks

    def close(self) -> Chunk:
        """The last chunk. A text that found no other reason to end was cancelled."""
        sequence, rest, decoded = self._sequence, self._detokenizer.flush(), sum(self._rounds)
        read = sequence.prompt_length - sequence.cached_tokens
        stats = Stats(
            round_lengths=self._rounds,
            tokens_per_round=decoded / len(self._rounds) if decoded else 0.0,
            decode_tokens_per_second=decoded / (self._last - self._first) if decoded else 0.0,
            prompt_tokens_per_second=read / (self._first - sequence.started) if self.begun else 0.0,
            prompt_tokens=sequence.prompt_length,
            cached_tokens=sequence.cached_tokens,
        )
        text = "".join(self._parts) + rest
        result = Result(text, self._tokens, self.finish_reason or "cancelled", stats)
        return Chunk(rest, result=result)
