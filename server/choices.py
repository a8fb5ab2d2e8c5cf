"""What OpenAI's chat and text completions share: choices, usage and the form of a stream."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Annotated, TypeVar

from pydantic import Field

from ..runtime.options import Prompt
from ..runtime.results import Chunk, Result
from .errors import ApiError
from .exchange import Ask, Exchange, event
from .fields import MAX_CHOICES, Body, Fields, Json
from .generation import Generation

_DONE = "data: [DONE]\n\n"


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesBody(Body):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False


B = TypeVar("B", bound=ChoicesBody)


class Choices(Exchange[B]):
    """A subclass says what a choice holds."""

    # The `object` of a whole answer, and of an event.
    objects: tuple[str, str]
    _streamed = 0

    @abstractmethod
    def _whole_choice(self, generation: Generation, result: Result) -> Json: ...

    @abstractmethod
    def _chunk_choice(self, generation: Generation, chunk: Chunk) -> Json: ...

    def whole(self) -> Json:
        def choice(generation: Generation, result: Result) -> Json:
            common = self._choice(generation, result.tokens, result)
            return common | self._whole_choice(generation, result)

        # One at a time, since logprobs take far more memory as objects than as text.
        pairs = zip(self.generations, self.results, strict=True)
        choices = [partial(choice, *pair) for pair in pairs]
        return self._envelope(self.objects[0], choices) | {"usage": self._usage()}

    def events(self, generation: Generation, chunk: Chunk) -> str:
        tokens = [] if chunk.token is None else [chunk.token]
        self._streamed += len(tokens)
        choice = self._choice(generation, tokens, chunk.result)
        data = self._envelope(self.objects[1], [choice | self._chunk_choice(generation, chunk)])
        if self.body.stream_options.continuous_usage_stats:
            data["usage"] = self._counts(self._streamed)
        return event(data)

    def closing(self) -> str:
        if not self.body.stream_options.include_usage:
            return _DONE
        return event(self._envelope(self.objects[1], []) | {"usage": self._usage()}) + _DONE

    def failure(self, error: ApiError) -> str:
        return super().failure(error) + _DONE

    def _ask(self, prompts: list[Prompt], options: Json) -> Ask:
        ask = super()._ask(prompts, options)
        ask.choices = self.body.n
        return ask

    def _choice(self, generation: Generation, tokens: list[int], result: Result | None) -> Json:
        reason = None
        if result:
            stopped = "tool_calls" if result.tool_calls else "stop"
            reason = stopped if result.finish_reason == "stop" else "length"
        choice: Json = {"index": generation.index, "finish_reason": reason}
        return choice | {"token_ids": tokens} if self.body.return_token_ids else choice

    def _envelope(self, kind: str, choices: Sequence[object]) -> Json:
        names = {"id": self.id, "object": kind, "model": self.name}
        return names | {"created": self.created, "choices": choices}

    def _counts(self, completion: int) -> Json:
        # A prompt counts once, however many choices it has.
        prompt = sum(len(g.prompt) for g in self.generations[:: self.body.n])
        counts = {"prompt_tokens": prompt, "completion_tokens": completion}
        return counts | {"total_tokens": prompt + completion}

    def _answer_tokens(self) -> int:
        return sum(len(result.tokens) for result in self.results)

    def _usage(self) -> Json:
        stats = [result.stats for result in self.results]
        return self._counts(self._answer_tokens()) | {
            "prompt_tokens_details": {
                "cached_tokens": sum(s.cached_tokens for s in stats[:: self.body.n])
            },
            "completion_tokens_details": {
                "reasoning_tokens": sum(g.output.reasoning_tokens for g in self.generations),
                "accepted_prediction_tokens": sum(s.accepted_guesses for s in stats),
                "rejected_prediction_tokens": sum(s.rejected_guesses for s in stats),
            },
        }
