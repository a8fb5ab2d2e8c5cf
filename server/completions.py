"""`/v1/completions`."""

from functools import cached_property
from typing import cast

from pydantic import StrictInt

from ..runtime.options import Prompt
from ..runtime.output import to_logprob
from ..runtime.results import Chunk, Logprob, Result
from .choices import Choices, ChoicesBody
from .errors import ApiError, ListOf
from .exchange import Ask
from .fields import Json
from .generation import Generation


class CompletionBody(ChoicesBody):
    prompt: str | ListOf[StrictInt] | ListOf[str] | ListOf[ListOf[StrictInt]]
    logprobs: int | None = None
    echo: bool = False
    suffix: str = ""


class Completion(Choices[CompletionBody]):
    """With `echo`, `max_tokens` may be 0. One token is then made, and left out."""

    body_type = CompletionBody
    id_prefix = "cmpl-"
    objects = "text_completion", "text_completion"

    def ask(self) -> Ask:
        body = self.body
        if body.suffix and body.echo:
            raise ApiError(400, "echo: it cannot go with suffix. Leave one out.", "echo")
        limit = 1 if self._only_echo else body.max_tokens
        options: Json = {"raw": True, "max_tokens": limit, "logprobs": body.logprobs}
        # Clients send an empty one for none.
        options["suffix"] = body.suffix or None
        scored = body.echo and body.logprobs is not None
        return self._ask(self._prompts, options | {"prompt_logprobs": scored})

    @cached_property
    def _prompts(self) -> list[Prompt]:
        prompt = self.body.prompt
        several = prompt and isinstance(prompt, list) and not isinstance(prompt[0], int)
        return cast(list[Prompt], prompt if several else [prompt])

    @cached_property
    def _offsets(self) -> dict[Generation, int]:
        """How many characters the tokens of each choice have come to, once it has begun."""
        return {}

    @property
    def _only_echo(self) -> bool:
        return self.body.echo and self.body.max_tokens == 0

    def _answer_tokens(self) -> int:
        return 0 if self._only_echo else super()._answer_tokens()

    def _choice(self, generation: Generation, tokens: list[int], result: Result | None) -> Json:
        return super()._choice(generation, [] if self._only_echo else tokens, result)

    def _whole_choice(self, generation: Generation, result: Result) -> Json:
        return self._text_choice(generation, result.text, result.logprobs)

    def _chunk_choice(self, generation: Generation, chunk: Chunk) -> Json:
        return self._text_choice(generation, chunk.text, [chunk.logprob] if chunk.logprob else [])

    def _text_choice(self, generation: Generation, text: str, logprobs: list[Logprob]) -> Json:
        if self._only_echo:
            text, logprobs = "", []
        scored: list[Logprob | None] = [*logprobs]
        tokens = [logprob.token for logprob in logprobs]
        if self.body.echo and generation not in self._offsets:
            text, tokens = self._prompt_text(generation) + text, generation.prompt + tokens
            earlier = (to_logprob(x, self.model) for x in generation.sequence.prompt_scores)
            # Nothing predicts the first token.
            scored = [None, *earlier, *scored]
        self._offsets.setdefault(generation, 0)
        if self.body.logprobs is None:
            return {"text": text, "logprobs": None}
        return {"text": text, "logprobs": self._logprobs(generation, tokens, scored)}

    def _prompt_text(self, generation: Generation) -> str:
        if isinstance(prompt := self._prompts[generation.index // self.body.n], str):
            return prompt
        pieces = (self.model.piece(token, special=True) for token in generation.prompt)
        return b"".join(pieces).decode(errors="replace")

    def _logprobs(
        self, generation: Generation, tokens: list[int], scored: list[Logprob | None]
    ) -> Json:
        offsets = []
        for token, own in zip(tokens, scored, strict=True):
            offsets.append(self._offsets[generation])
            if own or not (self.model.adds_bos and token == self.model.bos):
                piece = self.model.piece(token, special=True)
                self._offsets[generation] += sum(byte & 0xC0 != 0x80 for byte in piece)
        return {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [own and own.logprob for own in scored],
            "top_logprobs": [
                own and {self._name(x.token): x.logprob for x in (own, *own.top)} for own in scored
            ],
            "text_offset": offsets,
        }

    def _name(self, token: int) -> str:
        """A key of its own also for a token that is part of a character."""
        return self.model.piece(token, special=True).decode(errors="backslashreplace")
