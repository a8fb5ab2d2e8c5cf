"""`Engine`: text in, text out, for any number of conversations and threads."""

import contextlib
import math
import queue
import threading
from collections.abc import Generator
from typing import Self

from ..cython_ext.openmp import release_team
from ..cython_ext.sampler import Sampler
from ..formats.errors import DFlashError
from .checks import native_errors
from .core.scheduler import Scheduler
from .core.sequence import Sequence, Update
from .guard import Guard
from .loading import load_scheduler, open_pair
from .options import EngineArgs, Request, SamplingParams, as_strings, takes_fields_of
from .results import Chunk, Result
from .text.detokenizer import Detokenizer
from .text.output import OutputBuilder
from .text.prompts import prompt_tokens

# A waiting caller also looks this often, in seconds, whether it was cancelled.
_PATIENCE = 0.05
# The steps that a stream runs ahead of its reader before it pauses.
_STREAM_LEAD = 4


class Engine:
    """A target GGUF and, optionally, a draft that speeds it up without changing its text.

    The draft is a DFlash draft, or a small model with the target's vocabulary. Either file may be
    a path or `owner/repo/file.gguf`. The options are those of `dflash-gguf run`, and `parallel`.
    """

    @takes_fields_of(EngineArgs)
    def __init__(self, args: EngineArgs) -> None:
        target, draft = open_pair(args.target, args.draft)
        scheduler = load_scheduler(target, draft, args)
        release_team()
        self._width = args.width
        paths = [*target.paths, *(draft.paths if draft else ())]
        threads = scheduler.target.compute.threads
        self._guard = Guard(scheduler, paths, threads, Scheduler.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the models, once any round in progress has ended. Unfinished generations fail."""
        self._guard.close()

    @takes_fields_of(Request)
    def generate(self, request: Request) -> Result:
        """Answer `prompt`: a user message, a list of messages, or token ids."""
        *_, last = self._start(request, lead=math.inf)
        assert last.result is not None
        return last.result

    @takes_fields_of(Request)
    def stream(self, request: Request) -> Generator[Chunk, None, None]:
        """Like `generate`, a token at a time. Closing the stream ends the generation."""
        return self._start(request, lead=_STREAM_LEAD)

    def _start(self, request: Request, lead: float) -> Generator[Chunk, None, None]:
        """Refuse a bad request now. Its sequence begins when the first chunk is asked for."""
        target = self._guard.state.target
        prompt, detokenizer = prompt_tokens(target, request), Detokenizer(as_strings(request.stop))
        if request.grammar:
            with native_errors("grammar", "parsing it", "Give GBNF with a rule named root."):
                Sampler(target.weights, request, 0, [])
        return self._run(prompt, request, detokenizer, lead)

    def _submit(self, prompt: list[int], params: SamplingParams, lead: float) -> Sequence:
        scheduler = self._guard.state
        target = scheduler.target
        # Guesses would change the text of a target that is not causal.
        width = (params.width or self._width) if target.context.causal else 1
        sequence = Sequence(target.weights, prompt, params, width, target.size, lead)
        scheduler.sequences.append(sequence)
        return sequence

    def _run(
        self, prompt: list[int], params: SamplingParams, detokenizer: Detokenizer, lead: float
    ) -> Generator[Chunk, None, None]:
        sequence = self._submit(prompt, params, lead)
        try:
            output = OutputBuilder(sequence, detokenizer)
            while not output.finish_reason and (update := self._next_update(sequence)):
                reading = not output.begun
                chunks = output.add(update, self._guard.state.target.weights)
                sequence.aborted = output.finish_reason is not None
                if reading and params.progress:
                    done = sequence.prompt_length if chunks else update.cached
                    params.progress(done, sequence.prompt_length)
                yield from chunks
        finally:
            # No lock: the garbage collector may close a stream in any thread, at any time.
            sequence.aborted = True
            release_team()
        yield output.close()

    def _next_update(self, sequence: Sequence) -> Update | None:
        """None once it is cancelled."""
        while not sequence.params.cancelled:
            # Read first, since its last update comes before it retires.
            retired = sequence.retired
            if sequence.updates:
                return sequence.updates.popleft()
            if retired:
                if error := sequence.error:
                    raise DFlashError(error.subject, error.cause, error.fix)
                self._guard.require_open()
                break
            self._step_or_wait(sequence)
        return None

    def _step_or_wait(self, sequence: Sequence) -> None:
        """Whichever caller needs a token runs the next step, for all."""
        sequence.reader = threading.get_ident()
        if not self._guard.try_run(Scheduler.step):
            with contextlib.suppress(queue.Empty):
                sequence.doorbell.get(timeout=_PATIENCE)
            return
        others = [s for s in self._guard.state.sequences.copy() if s.reader != sequence.reader]
        if others:
            release_team()
        for other in others:
            if other.doorbell.empty():
                other.doorbell.put(None)


def scheduler_of(engine: Engine) -> Scheduler:
    """What an open engine runs on, for `bench` and for tests. It is no part of the interface."""
    return engine._guard.state
