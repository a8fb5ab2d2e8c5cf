"""`Engine`: text in, text out, for any number of conversations and threads."""

import contextlib
import math
import queue
import threading
from collections.abc import Generator
from functools import partial
from typing import Self
from weakref import WeakSet

from ..cython_ext.openmp import release_team
from ..formats.errors import DFlashError
from .checks import native_errors
from .core.scheduler import Scheduler
from .core.sequence import Sequence
from .guard import Guard
from .loading import load_scheduler, open_pair
from .options import EngineArgs, Request, takes_fields_of
from .results import Chunk, Result
from .text.output import OutputBuilder
from .text.prompts import prompt_tokens

# A waiting caller also looks this often, in seconds, whether it was cancelled.
_PATIENCE = 0.05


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
        # Those of streams that have not begun, too.
        self._sequences: WeakSet[Sequence] = WeakSet()
        paths = [*target.paths, *(draft.paths if draft else ())]
        threads = scheduler.target.compute.threads
        self._guard = Guard(scheduler, paths, threads, partial(_let_go, self._sequences))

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
        sequence = self._new_sequence(request)
        sequence.lead = math.inf
        *_, last = self._run(sequence, OutputBuilder(sequence))
        assert last.result is not None
        return last.result

    @takes_fields_of(Request)
    def stream(self, request: Request) -> Generator[Chunk, None, None]:
        """Like `generate`, a token at a time. Closing the stream ends the generation."""
        sequence = self._new_sequence(request)
        return self._run(sequence, OutputBuilder(sequence))

    def _new_sequence(self, request: Request) -> Sequence:
        target = self._guard.state.target
        tokens = prompt_tokens(target, request)
        # Guesses would change the text of a target that is not causal.
        width = (request.width or self._width) if target.context.causal else 1
        with native_errors("grammar", "parsing it", "Give GBNF with a rule named root."):
            sequence = Sequence(target.weights, tokens, request, width, target.size)
        self._sequences.add(sequence)
        return sequence

    def _run(self, sequence: Sequence, output: OutputBuilder) -> Generator[Chunk, None, None]:
        params = sequence.params
        try:
            self._guard.state.sequences.append(sequence)
            while not (output.finish_reason or params.cancelled):
                if sequence.updates:
                    update, reading = sequence.updates.popleft(), not output.begun
                    chunks = output.add(update, self._guard.state.target.weights)
                    sequence.aborted = output.finish_reason is not None
                    if reading and params.progress:
                        done = sequence.prompt_length if chunks else update.cached
                        params.progress(done, sequence.prompt_length)
                    yield from chunks
                elif error := sequence.error:
                    raise DFlashError(error.subject, error.cause, error.fix)
                else:
                    self._step_or_wait(sequence)
        finally:
            # No lock: the garbage collector may close a stream in any thread, at any time.
            sequence.aborted = True
            release_team()
        yield output.close()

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


def _let_go(sequences: WeakSet[Sequence], scheduler: Scheduler) -> None:
    """A stream that is still referenced must not keep the models loaded."""
    for sequence in list(sequences):
        sequence.sampler.close()
        sequence.slot = None
    scheduler.sequences.clear()
