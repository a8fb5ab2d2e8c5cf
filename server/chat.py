"""`/v1/chat/completions`."""

from collections import Counter
from functools import cached_property

from ..runtime.results import Chunk, Logprob, Result
from .choices import Choices, ChoicesBody
from .errors import ApiError, ListOf
from .exchange import Ask, event
from .fields import Json
from .generation import Generation


class ChatBody(ChoicesBody):
    messages: ListOf[Json]
    max_completion_tokens: int | None = None
    tools: ListOf[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    continue_final_message: bool = False
    include_reasoning: bool = True


class Chat(Choices[ChatBody]):
    """Clients know the reasoning by one of two names, so it goes out under both."""

    body_type = ChatBody
    id_prefix = "chatcmpl-"
    objects = "chat.completion", "chat.completion.chunk"

    def ask(self) -> Ask:
        body = self.body
        if body.top_logprobs and not body.logprobs:
            raise ApiError(
                400, "top_logprobs: it needs logprobs. Set that to true.", "top_logprobs"
            )
        options = {
            "max_tokens": body.max_completion_tokens,
            "tools": body.tools or None,
            "tool_choice": body.tool_choice,
            "logprobs": body.top_logprobs if body.logprobs else None,
            "parallel_tool_calls": body.parallel_tool_calls,
            "continue_final_message": body.continue_final_message,
        }
        return self._ask([body.messages], options)

    def opening(self) -> str:
        delta = {"delta": {"role": "assistant", "content": ""}}
        choices = (self._choice(generation, [], None) | delta for generation in self.generations)
        return "".join(event(self._envelope(self.objects[1], [choice])) for choice in choices)

    def _whole_choice(self, generation: Generation, result: Result) -> Json:
        message = result.message
        if not self.body.include_reasoning:
            message.pop("reasoning_content", None)
        elif result.reasoning:
            message["reasoning"] = result.reasoning
        if result.tool_calls and not result.content:
            message["content"] = None
        return {"message": message, "logprobs": self._logprobs(result.logprobs)}

    def _chunk_choice(self, generation: Generation, chunk: Chunk) -> Json:
        delta: Json = {"content": chunk.content}
        if chunk.reasoning and self.body.include_reasoning:
            delta["reasoning_content"] = delta["reasoning"] = chunk.reasoning
        for call in chunk.tool_calls:
            index = {"index": self._calls_sent[generation]}
            delta.setdefault("tool_calls", []).append(index | call.to_dict())
            self._calls_sent[generation] += 1
        return {
            "delta": delta,
            "logprobs": self._logprobs([chunk.logprob] if chunk.logprob else []),
        }

    @cached_property
    def _calls_sent(self) -> Counter[Generation]:
        return Counter()

    def _logprobs(self, logprobs: list[Logprob]) -> Json | None:
        content = [
            self._entry(own) | {"top_logprobs": [self._entry(other) for other in own.top]}
            for own in logprobs
            if not self.model.ends_text(own.token)
        ]
        return {"content": content} if self.body.logprobs else None

    def _entry(self, logprob: Logprob) -> Json:
        piece = self.model.piece(logprob.token, special=True)
        return {"token": logprob.text, "logprob": logprob.logprob, "bytes": list(piece)}
