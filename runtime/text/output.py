"""A generation's output as its reader sees it grow: its text, why it ends, and its timing."""

from collections import deque

from ...cython_ext.context import Scores
from ...cython_ext.model import Model
from ..core.sequence import Sequence, Update
from ..options import as_strings
from ..results import Chunk, FinishReason, Logprob, Result, Stats
from .detokenizer import Detokenizer
from .reply import Parts, ReplyFormat, ReplyParser

# JSON has no infinity. This is what OpenAI's API gives in its place.
_LEAST_LOGPROB = -9999.0


class OutputBuilder:
    """Turns one sequence's updates into chunks. It alone knows of stop strings."""

    def __init__(self, sequence: Sequence, format: ReplyFormat) -> None:
        self.finish_reason: FinishReason | None = None
        self.detokenizer = Detokenizer(as_strings(sequence.params.stop))
        self._sequence, self._format = sequence, format
        self._parser = ReplyParser(format)
        # Control tokens have no text, so those that the parser needs wait here with their places.
        self._markers: deque[tuple[int, str]] = deque()
        self._parsed = 0
        self._chunks: list[Chunk] = []
        self._rounds: list[int] = []
        self._guesses = 0
        self._first = self._last = 0.0

    @property
    def begun(self) -> bool:
        """Whether the answer has a token yet."""
        return bool(self._chunks)

    @property
    def reasoning_tokens(self) -> int:
        """How many tokens it took to end the reasoning."""
        return max((n for n, chunk in enumerate(self._chunks, 1) if chunk.reasoning), default=0)

    def add(self, update: Update, model: Model) -> list[Chunk]:
        """A chunk for each new token, up to the one that ends the text."""
        sequence, before = self._sequence, len(self._chunks)
        new = sequence.tokens[sequence.prompt_length + before : update.length]
        for index, token in enumerate(new):
            chunk = self._chunk(token, index < update.guessed, model)
            self._chunks.append(chunk)
            only_call = chunk.tool_calls and not self._format.tools.parallel
            if model.ends_text(token) or self.detokenizer.stopped or only_call:
                self.finish_reason = "stop"
                break
        chunks = self._chunks[before:]
        self._guesses += update.guesses
        if chunks:
            self._last = update.time
            if before:
                self._rounds.append(len(chunks))
            else:
                self._first = update.time
        if not self.finish_reason and update.length == sequence.max_length:
            asked = len(self._chunks) == sequence.params.max_tokens
            self.finish_reason = "length" if asked else "context"
        return chunks

    def close(self) -> Chunk:
        """The last chunk. A text that found no other reason to end was cancelled."""
        rest = self.detokenizer.flush()
        parts = self._parse(rest, last=True)
        chunks = [*self._chunks, Chunk(rest, **vars(parts))]
        result = Result(
            text="".join(chunk.text for chunk in chunks),
            tokens=[chunk.token for chunk in chunks if chunk.token is not None],
            finish_reason=self.finish_reason or "cancelled",
            stats=self._stats(),
            reasoning="".join(chunk.reasoning for chunk in chunks),
            content="".join(chunk.content for chunk in chunks),
            tool_calls=[call for chunk in chunks for call in chunk.tool_calls],
            logprobs=[chunk.logprob for chunk in chunks if chunk.logprob],
        )
        return Chunk(rest, result=result, **vars(parts))

    def _chunk(self, token: int, guessed: bool, model: Model) -> Chunk:
        piece = b""
        if not model.ends_text(token) and not (piece := model.piece(token)):
            name = model.piece(token, special=True).decode(errors="replace")
            if any(name in marker for marker in self._format.family.markers):
                self._markers.append((self._parsed + self.detokenizer.held, name))
        text, logprob = self.detokenizer.push(piece), None
        if self._sequence.params.logprobs is not None:
            logprob = to_logprob(self._sequence.sampler.logprobs[len(self._chunks)], model)
        return Chunk(text, token, guessed, logprob=logprob, **vars(self._parse(text)))

    def _parse(self, text: str, last: bool = False) -> Parts:
        start, self._parsed = self._parsed, self._parsed + len(text)
        marked, done = "", 0
        while self._markers and self._markers[0][0] <= self._parsed:
            place, name = self._markers.popleft()
            marked, done = marked + text[done : place - start] + name, place - start
        return self._parser.feed(marked + text[done:], last)

    def _stats(self) -> Stats:
        sequence, decoded = self._sequence, sum(self._rounds)
        read = sequence.prompt_length - sequence.cached_tokens
        accepted = sum(chunk.from_draft for chunk in self._chunks)
        return Stats(
            round_lengths=self._rounds,
            tokens_per_round=decoded / len(self._rounds) if decoded else 0.0,
            decode_tokens_per_second=decoded / (self._last - self._first) if decoded else 0.0,
            prompt_tokens_per_second=read / (self._first - sequence.started) if self.begun else 0.0,
            prompt_tokens=sequence.prompt_length,
            cached_tokens=sequence.cached_tokens,
            accepted_guesses=accepted,
            rejected_guesses=self._guesses - accepted,
        )


def to_logprob(scores: Scores, model: Model) -> Logprob:
    """From a token's score, and those of its row's likeliest."""
    own, *top = (
        (token, model.piece(token, special=True).decode(errors="replace"), max(x, _LEAST_LOGPROB))
        for token, x in scores
    )
    return Logprob(*own, [Logprob(*other) for other in top])
