"""`Engine`: text in, text out, for any number of conversations and threads."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Self

from .convert.named import gguf_pair
from .runtime.engine_core import EngineCore
from .runtime.options import Effort, EngineArgs, Messages, Request
from .runtime.results import Result
from .runtime.signatures import takes_fields_of
from .runtime.stream import Stream
from .runtime.text.job import full_prompt


class Engine:
    """A target model and, optionally, a draft that speeds it up without changing its text.

    The draft is a DFlash draft, an MTP or EAGLE-3 head, or a small model with any vocabulary.
    Without one, a head inside the target is used, unless the draft is "none". The names of models
    and the options are those of `dflash-gguf serve`, so a checkpoint is converted on first use.
    """

    @takes_fields_of(EngineArgs)
    def __init__(self, args: EngineArgs) -> None:
        target, draft = gguf_pair(args.target, args.draft)
        self._core = EngineCore(replace(args, target=target, draft=draft))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the models, once any round in progress has ended. Unfinished generations fail."""
        self._core.close()

    @property
    def context(self) -> int:
        """How many tokens a prompt and its answer may have together."""
        return self._core.target.size

    @takes_fields_of(Request)
    def generate(self, request: Request) -> Result:
        """Answer `prompt`: a user message, a list of messages, or token ids."""
        return self._core.generate(request)

    @takes_fields_of(Request)
    def stream(self, request: Request) -> Stream:
        """Like `generate`, a token at a time, with `for` or `async for`.

        Closing the stream ends the generation.
        """
        return self._core.stream(request)

    def tokenize(
        self,
        prompt: str | Messages,
        *,
        tools: Messages | None = None,
        template_options: Mapping[str, object] | None = None,
        reasoning_effort: Effort | None = None,
        continue_final_message: bool = False,
    ) -> list[int]:
        """The token ids of a raw text, or of messages after the chat template, however long."""
        request = Request(
            prompt,
            raw=True,
            tools=tools,
            template_options=template_options,
            reasoning_effort=reasoning_effort,
            continue_final_message=continue_final_message,
        )
        return full_prompt(self._core.target, request)[1]
