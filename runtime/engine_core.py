"""`EngineCore`: loaded models and their scheduler, for any number of conversations and threads."""

import contextlib
import math
import queue
import threading
from collections.abc import Generator
from dataclasses import replace
from typing import Self

from ..cython_ext.openmp import release_team
from ..formats.errors import DFlashError
from .core.scheduler import Scheduler
from .guard import Guard
from .loading.devices import runs_on_cpu
from .loading.load import load_scheduler, open_pair, within_batching
from .loading.memory import roomy_context
from .loading.prompt_cache import PromptCacheOpener
from .options import EngineArgs, Request
from .output import OutputBuilder, to_logprob
from .results import Chunk, Result
from .sequence import Sequence, Update
from .stream import Stream
from .target.model import LanguageModel
from .text.chat_template import read_template
from .text.job import Job, prepare

# A waiting caller also looks this often, in seconds, whether it was cancelled.
_PATIENCE = 0.05
# The steps that a stream runs ahead of its reader before it pauses.
_STREAM_MAX_UNREAD = 4


class EngineCore:
    """What `Engine`, the commands and the server run on.

    `generate` and `stream` step the scheduler in their caller's thread. The server has one thread
    for that, so it uses `submit` and `step`.
    """

    def __init__(self, args: EngineArgs, roomy: bool = False) -> None:
        """If `roomy`, the default context is as long as memory comfortably holds."""
        template = (
            None if args.chat_template_file is None else read_template(args.chat_template_file)
        )
        target, draft = open_pair(args.target, args.draft)
        if template:
            target = replace(target, chat_template=template, tool_template=None)
        args = within_batching(target, draft, args)
        if roomy and args.context is None and runs_on_cpu(args):
            args = replace(args, context=roomy_context(target, draft, args))
        opener = None if args.prompt_cache is None else PromptCacheOpener(args, target, draft)
        scheduler = load_scheduler(target, draft, args)
        self._width = args.width
        self.draft_path = draft.file.path if draft else None
        paths = [*target.paths, *(draft.file.paths if draft else ())]
        self._guard = Guard(
            scheduler, paths, scheduler.target.compute, Scheduler.close, Scheduler.distrust_caches
        )
        if opener:
            scheduler.prompt_cache = opener.open(scheduler, self._guard.files)
        release_team()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the models, once any round in progress has ended. Unfinished generations fail."""
        self._guard.close()

    @property
    def scheduler(self) -> Scheduler:
        """For its measurements. Only `step` may run it."""
        return self._guard.state

    @property
    def target(self) -> LanguageModel:
        """Any thread may read its file, its sizes and its vocabulary."""
        return self.scheduler.target

    @property
    def unsaved(self) -> bool:
        """Whether a step with nothing to run would still give the prompt cache something."""
        cache = self.scheduler.prompt_cache
        return cache is not None and cache.behind

    def generate(self, request: Request) -> Result:
        """The whole answer."""
        *_, last = self._run(prepare(self.target, request), math.inf, threading.Event())
        assert last.result is not None
        return last.result

    def stream(self, request: Request) -> Stream:
        """A bad request is refused now. Its sequence begins when the first chunk is asked for."""
        job, aborted = prepare(self.target, request), threading.Event()
        return Stream(self._run(job, _STREAM_MAX_UNREAD, aborted), aborted.set)

    def submit(self, job: Job, max_unread: float = math.inf) -> Sequence:
        """`Scheduler.submit`, at the engine's width unless the job has its own."""
        return self.scheduler.submit(job, job.params.width or self._width, max_unread)

    def step(self) -> bool:
        """Run one pass for all that has been submitted, or return False if none of it can run."""
        return self._guard.run(Scheduler.step)

    def _run(
        self, job: Job, max_unread: float, aborted: threading.Event
    ) -> Generator[Chunk, None, None]:
        sequence, params = self.submit(job, max_unread), job.params
        try:
            output = OutputBuilder(sequence, job.format)
            while not output.finish_reason and (update := self._next_update(sequence, aborted)):
                reading = not output.begun
                chunks = output.add(update, self.target.weights)
                sequence.aborted = output.finish_reason is not None
                if reading and params.progress:
                    done = sequence.prompt_length if chunks else update.cached
                    params.progress(done, sequence.prompt_length)
                yield from chunks
            self.save(sequence)
        finally:
            # No lock: the garbage collector may close a stream in any thread, at any time.
            sequence.aborted = True
            release_team()
        yield self._with_prompt_logprobs(output.close(), sequence)

    def save(self, sequence: Sequence) -> None:
        """No step may follow for a long time, so the end of this text goes to the disk now."""
        sequence.aborted = True
        # Its answer is whole, whatever has become of the engine since.
        with contextlib.suppress(DFlashError):
            if self.scheduler.prompt_cache:
                self._guard.try_run(Scheduler.save)

    def _with_prompt_logprobs(self, last: Chunk, sequence: Sequence) -> Chunk:
        if not (last.result and sequence.prompt_scores):
            return last
        model = self.target.weights
        logprobs = [to_logprob(scores, model) for scores in sequence.prompt_scores]
        return replace(last, result=replace(last.result, prompt_logprobs=logprobs))

    def _next_update(self, sequence: Sequence, aborted: threading.Event) -> Update | None:
        """None once it is cancelled."""
        while not (sequence.params.cancelled or aborted.is_set()):
            if sequence.updates:
                return sequence.updates.popleft()
            if sequence.drained:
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
                sequence.wakeup.get(timeout=_PATIENCE)
            return
        others = [s for s in self.scheduler.sequences.copy() if s.reader != sequence.reader]
        if others:
            release_team()
        for other in others:
            if other.wakeup.empty():
                other.wakeup.put(None)
