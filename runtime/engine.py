"""`Engine`: text in, text out, safe to share between conversations and threads."""

import secrets
import threading
from collections.abc import Callable, Generator, Sequence
from typing import Self, TypeVar, Unpack

from ..cython_ext.sampler import Sampler
from ..formats.errors import DFlashError, StrPath
from .checks import native_errors
from .decoder import Decoder, Text
from .draft_policy import BlockChoice
from .loading import load_decoder
from .options import (
    DEFAULT_CONTEXT,
    MAX_WIDTH,
    GenerationOptions,
    Request,
    Setup,
    Width,
    check_width,
)
from .planner import AutoWidth, Experience, FixedWidth, Planner
from .prompts import Prompt, prompt_tokens
from .results import Chunk, Result
from .transcript import Transcript

T = TypeVar("T")


class Engine:
    """A target GGUF and, optionally, a DFlash draft that speeds it up without changing its text.

    Either may be a path or `owner/repo/file.gguf`. The options are those of `dflash-gguf run`.
    """

    def __init__(
        self,
        target: StrPath,
        draft: StrPath | None = None,
        *,
        width: Width = "auto",
        context: int | None = None,
        draft_context: int = DEFAULT_CONTEXT,
        threads: int | None = None,
        kernels: str = "auto",
        cache_type: str = "f16",
        flash_attention: bool | None = None,
        gpu_layers: int | None = None,
        devices: Sequence[str] = (),
        rpc: Sequence[str] = (),
    ) -> None:
        check_width(width)
        setup = Setup(
            context,
            draft_context,
            threads,
            kernels,
            cache_type,
            flash_attention,
            gpu_layers,
            devices,
            rpc,
        )
        self._width = width
        self._lock = threading.RLock()
        decoder = load_decoder(target, draft, setup, width)
        self._decoder: Decoder | None = decoder
        self._path = decoder.target.file.path
        self._experience = _no_experience(decoder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the models, once any round in progress has ended."""
        with self._lock:
            self._decoder = None

    def generate(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Result:
        """Answer `prompt`: a user message, a list of messages, or token ids."""
        with self._lock:
            *_, last = self.stream(prompt, **options)
        assert last.result is not None
        return last.result

    def stream(
        self, prompt: Prompt, **options: Unpack[GenerationOptions]
    ) -> Generator[Chunk, None, None]:
        """Like `generate`, a token at a time. Closing the stream ends the generation."""
        request = Request(**options)
        target = self._open().target
        tokens = prompt_tokens(target.model, target.file, prompt, request)
        if not tokens:
            raise DFlashError("prompt", "it is empty", "Give some text.")
        if len(tokens) >= target.size:
            cause = f"its {len(tokens)} tokens leave no room in a context of {target.size}"
            raise DFlashError("prompt", cause, "Shorten it, or raise --context.")
        seed = secrets.randbelow(2**32 - 1) if request.seed is None else request.seed
        with native_errors("grammar", "parsing it", "Give GBNF with a rule named root."):
            sampler = Sampler(target.model, request, seed, tokens)
        text = Text(
            tokens, len(tokens), sampler, self._planner(request.width or self._width, tokens)
        )
        return self._run(text, request, Transcript(request, len(tokens), target.size - len(tokens)))

    def _open(self) -> Decoder:
        if self._decoder is None:
            raise DFlashError(self._path, "this engine is closed", "Open a new Engine.")
        return self._decoder

    def _planner(self, width: Width, prompt: list[int]) -> Planner:
        if self._experience is None:
            return FixedWidth(1)
        return AutoWidth(self._experience, prompt) if width == "auto" else FixedWidth(width)

    def _run(self, text: Text, request: Request, out: Transcript) -> Generator[Chunk, None, None]:
        def advance(decoder: Decoder) -> list[Chunk]:
            if len(text.tokens) > text.prompt_length:
                tokens, guessed = decoder.round(text, out.wanted)
            elif (first := decoder.read_prompt(text)) is not None:
                tokens, guessed = [first], 0
            else:
                return []
            model = decoder.target.model
            pieces = [None if model.ends_text(token) else model.piece(token) for token in tokens]
            return out.add(tokens, pieces, guessed)

        try:
            out.begin(self._step(text, lambda decoder: len(decoder.target.tokens)))
            while not (out.finish_reason or request.cancelled):
                reading = len(text.tokens) == text.prompt_length
                chunks, done = self._step(text, lambda d: (advance(d), len(d.target.tokens)))
                if reading and request.progress:
                    request.progress(done, text.prompt_length)
                yield from chunks
        finally:
            # No lock: the garbage collector may close a stream in any thread, at any time.
            text.finish()
        yield out.close()

    def _step(self, text: Text, work: Callable[[Decoder], T]) -> T:
        """Do `work` with the caches set to `text`. Other generations may run between steps."""
        with self._lock:
            decoder = self._open()
            try:
                with native_errors(self._path, "running it", "Try --kernels ggml or another file."):
                    decoder.serve(text)
                    return work(decoder)
            except BaseException:
                decoder.reset()
                raise


def _no_experience(decoder: Decoder) -> Experience | None:
    if decoder.draft is None:
        return None
    spec, target = decoder.draft.spec, decoder.target
    return Experience(
        BlockChoice(min(spec.block_size, MAX_WIDTH)),
        target.leaves,
        target.model.vocab_size,
        # Rows of a head that ggml has repacked cannot be picked out.
        trims=target.compute.kernels is not None
        and spec.variant == "dflash"
        and not spec.draft_vocab_size,
    )
