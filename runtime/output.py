"""A generation's output as its reader sees it grow: its text, why it ends, and its timing."""

from collections import deque

from ..cython_ext.context import Scores
from ..cython_ext.model import Model
from .options import as_strings
from .results import Chunk, FinishReason, Logprob, Result, Stats
from .sequence import Sequence, Update
from .text.detokenizer import Detokenizer
from .text.markers import MarkedText
from .text.reply import ReplyReader
from .text.reply_format import ReplyFormat

# JSON has no infinity. This is what OpenAI's API gives in its place.
_LEAST_LOGPROB = -9999.0


class OutputBuilder:
    """Turns one sequence's updates into chunks. It alone knows of stop strings."""

    def __init__(self, sequence: Sequence, format: ReplyFormat) -> None:
        self.finish_reason: FinishReason | None = None
        self._detokenizer = Detokenizer(as_strings(sequence.params.stop) + format.stops)
        self._sequence, self._format = sequence, format
        self._marked, self._reader = MarkedText(format.markers), ReplyReader(format)
        # What the reader has yet to get of each token, and whether that is text. The detokenizer
        # may hold text back, and the name of a control token waits behind it.
        self._waiting: deque[tuple[str, bool]] = deque()
        self._chunks: list[Chunk] = []
        self._rounds: list[int] = []
        self._guesses = 0
        self._first = self._last = 0.0

    @property
    def begun(self) -> bool:
        """Whether the answer has a token yet."""
        return bool(self._chunks)

    @property
    def stop_string(self) -> str | None:
        """The one of the caller's that ended the text."""
        stop = self._detokenizer.stopped
        return stop if stop in as_strings(self._sequence.params.stop) else None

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
            if model.ends_text(token) or self._detokenizer.stopped:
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
        rest = self._detokenizer.flush()
        self._pass_on(rest)
        self._reader.finish()
        parts = self._reader.take()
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
        text, logprob = "", None
        if not model.ends_text(token):
            piece = model.piece(token)
            if marked := self._marked.push(token, model):
                self._waiting.append((marked, bool(piece)))
            text = self._pass_on(self._detokenizer.push(piece))
            while (stop := self._detokenizer.stopped) and not self._applies(stop):
                text += self._pass_on(self._detokenizer.resume())
        if self._sequence.params.logprobs is not None:
            logprob = to_logprob(self._sequence.sampler.logprobs[len(self._chunks)], model)
        return Chunk(text, token, guessed, logprob=logprob, **vars(self._reader.take()))

    def _applies(self, stop: str) -> bool:
        """A caller's stop string is meant for the answer, and not for the reasoning or a call."""
        return stop in self._format.stops or self._reader.is_content(stop)

    def _pass_on(self, text: str) -> str:
        """Give the reader the marked form of `text`, which the detokenizer has released."""
        marked, missing = "", len(text)
        while self._waiting and (missing or not self._waiting[0][1]):
            piece, is_text = self._waiting.popleft()
            if is_text and len(piece) > missing:
                self._waiting.appendleft((piece[missing:], True))
                piece = piece[:missing]
            marked, missing = marked + piece, missing - len(piece) * is_text
        # At the end, half a character becomes U+FFFD.
        self._reader.feed(marked + text[len(text) - missing :])
        return text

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
