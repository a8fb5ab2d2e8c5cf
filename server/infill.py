"""`/infill`, in the form of llama-server, which editors such as llama.vim use."""

import re
import time
from functools import cached_property

from pydantic import Field

from ..runtime.options import Infill
from ..runtime.results import Chunk, Result
from .errors import ListOf
from .exchange import Ask, Exchange, event
from .fields import Body, Fields, Json
from .generation import Generation

# A line's indentation, once it is known to have ended.
_INDENTATION = re.compile(r"\n([ \t]*)(?=[^ \t\r\n])")


class OtherFile(Fields):
    text: str
    filename: str = "tmp"


class InfillBody(Body):
    input_prefix: str
    input_suffix: str
    input_extra: ListOf[OtherFile] = []
    prompt: str = ""
    n_indent: int = 0
    t_max_predict_ms: float = 0
    response_fields: ListOf[str] = Field([], max_length=64)
    # Editors name llama.cpp's "infill" sampler here. It is a hint.
    samplers: object = None


class _LineLimits:
    """Ends a text at a line that is indented too little, or at a line's end once time is up."""

    def __init__(self, least_indent: int, seconds: float) -> None:
        self._least_indent, self._seconds = least_indent, seconds
        self._line, self._length, self._started = "", 0, 0.0
        # How many characters are left, once it has ended.
        self.kept: int | None = None

    def is_enough(self, chunk: Chunk) -> bool:
        """Take the next chunk."""
        self._started = self._started or time.perf_counter()
        text = self._line + chunk.text
        self._length += len(chunk.text)
        for found in _INDENTATION.finditer(text):
            if len(found[1]) < self._least_indent:
                self.kept = self._length - len(text) + found.end()
                return True
        self._line = text[text.rfind("\n") :] if "\n" in text else ""
        if "\n" in chunk.text and 0 < self._seconds < time.perf_counter() - self._started:
            self.kept = self._length
        return self.kept is not None


class InfillExchange(Exchange[InfillBody]):
    """With `n_predict` at 0 it only reads the prompt. One token is then made, and left out."""

    body_type = InfillBody
    id_prefix = "infill-"
    _sent = 0

    def ask(self) -> Ask:
        body = self.body
        files = tuple((file.filename, file.text) for file in body.input_extra)
        prompt = Infill(body.input_prefix, body.input_suffix, body.prompt, files, cut_to_fit=True)
        only_reads = body.max_tokens == 0
        ask = self._ask([prompt], {"raw": True, "max_tokens": 1 if only_reads else None})
        ask.is_enough = self._limits.is_enough
        return ask

    def whole(self) -> Json:
        [generation], [result] = self.generations, self.results
        return self._last(generation, result, self._unsent(result.text))

    def events(self, generation: Generation, chunk: Chunk) -> str:
        content = self._unsent(chunk.text)
        if chunk.result:
            return event(self._last(generation, chunk.result, content))
        return event({"index": 0, "content": content, "stop": False})

    def closing(self) -> str:
        return ""

    @cached_property
    def _limits(self) -> _LineLimits:
        return _LineLimits(self.body.n_indent, self.body.t_max_predict_ms / 1000)

    def _unsent(self, text: str) -> str:
        """The part of the answer's next `text` that lies within the limits."""
        kept = 0 if self.body.max_tokens == 0 else self._limits.kept
        text = text if kept is None else text[: max(kept - self._sent, 0)]
        self._sent += len(text)
        return text

    def _last(self, generation: Generation, result: Result, content: str) -> Json:
        stats, word = result.stats, generation.output.stop_string
        stopped = result.finish_reason == "stop" and self._limits.kept is None
        predicted = 0 if self.body.max_tokens == 0 else len(result.tokens)
        read = stats.prompt_tokens - stats.cached_tokens
        answer: Json = {
            "index": 0,
            "content": content,
            "model": self.name,
            "stop": True,
            "stop_type": ("word" if word else "eos") if stopped else "limit",
            "stopping_word": word or "",
            "truncated": result.finish_reason == "context",
            "tokens_predicted": predicted,
            "tokens_evaluated": stats.prompt_tokens,
            "tokens_cached": stats.prompt_tokens + max(predicted - 1, 0),
            "timings": {
                "cache_n": stats.cached_tokens,
                **_timing("prompt", read, stats.prompt_tokens_per_second),
                **_timing("predicted", predicted, stats.decode_tokens_per_second),
            },
        }
        if not (wanted := self.body.response_fields):
            return answer
        answer |= {f"timings/{name}": value for name, value in answer["timings"].items()}
        return {name: answer[name] for name in wanted if name in answer}


def _timing(part: str, tokens: int, per_second: float) -> Json:
    each = 1000 / per_second if per_second else 0.0
    values = {"n": tokens, "ms": tokens * each, "per_token_ms": each, "per_second": per_second}
    return {f"{part}_{name}": value for name, value in values.items()}
