"""One choice of a request, and the thread that turns its tokens into chunks."""

import logging
import threading
import time
from collections.abc import Callable, Sequence

from ..formats.errors import DFlashError
from ..runtime.engine_core import EngineCore
from ..runtime.output import OutputBuilder
from ..runtime.results import Chunk, Result
from ..runtime.text.job import Job
from .errors import ApiError, internal_error, refusal

_log = logging.getLogger(__name__)
# The rounds that the engine runs ahead of a slow parse, which may be about to find a stop string.
# It is generous, since a paused sequence can lose its slot and have to read its prompt again.
_MAX_UNREAD = 64
# How often a long prompt gets a line in the log.
PROGRESS_SECONDS = 10

Item = tuple["Generation", Chunk | ApiError]
Deliver = Callable[[list[Item]], object]


class Generation:
    """Its last item is a chunk with the result, or an error.

    Parsing a reply can block, so each generation does that in a thread of its own.
    """

    def __init__(
        self,
        engine: EngineCore,
        job: Job,
        index: int,
        deliver: Deliver,
        is_enough: Callable[[Chunk], bool] | None,
    ) -> None:
        self.index, self.prompt = index, job.prompt
        self._target, self._deliver = engine.target, deliver
        self._is_enough = is_enough
        self.submitted = self._logged = time.perf_counter()
        self.sequence = engine.submit(job, _MAX_UNREAD)
        try:
            self.output = OutputBuilder(self.sequence, job.format)
        except BaseException:
            self.sequence.aborted = True
            raise
        self.result: Result | None = None
        self.first_token_seconds: float | None = None
        self._failure: ApiError | None = None
        self._has_reader = False

    @property
    def queue_seconds(self) -> float:
        """How long it waited for a slot."""
        return (self.sequence.started or time.perf_counter()) - self.submitted

    def wake(self) -> None:
        """Have its reader look at the sequence. For the driver's thread, as `fail` is."""
        if not self._has_reader:
            # Only now, so that a long queue takes no threads.
            self._start_reader()
        elif self.sequence.wakeup.empty():
            self.sequence.wakeup.put(None)

    def fail(self, error: ApiError) -> None:
        """End it with `error`, unless its text has ended."""
        self._failure = error
        self.sequence.aborted = True
        self.wake()

    def _start_reader(self) -> None:
        self._has_reader = True
        try:
            # Not a daemon, so that the program's exit waits until it has let go of the model.
            threading.Thread(target=self._read, name="reader", daemon=False).start()
        except RuntimeError:
            self._end(ApiError(503, "The server cannot start another thread. Try again shortly."))

    def _read(self) -> None:
        try:
            self._follow()
            last = self._last_item()
        except DFlashError as error:
            # The request was accepted, so whatever failed to parse is not the client's fault.
            last = ApiError(500, self._refusal(error).message)
        except Exception:
            _log.exception("reading a generation failed")
            last = internal_error()
        self._end(last)

    def _follow(self) -> None:
        sequence, output = self.sequence, self.output
        while not (sequence.aborted or sequence.drained):
            if sequence.updates:
                update = sequence.updates.popleft()
                chunks = output.add(update, self._target.weights)
                if not output.begun:
                    self._log_progress(update.cached)
                if (self._is_enough and any(map(self._is_enough, chunks))) or output.finish_reason:
                    sequence.aborted = True
                self._send(chunks)
            else:
                sequence.wakeup.get()

    def _log_progress(self, read: int) -> None:
        now = time.perf_counter()
        if now - max(self._logged, self.sequence.started) >= PROGRESS_SECONDS:
            self._logged = now
            _log.info(f"reading a prompt: {read} of {len(self.prompt)} tokens")

    def _send(self, chunks: Sequence[Chunk]) -> None:
        if chunks:
            if self.first_token_seconds is None:
                self.first_token_seconds = time.perf_counter() - self.submitted
            self._deliver([(self, chunk) for chunk in chunks])

    def _last_item(self) -> Chunk | ApiError:
        if not self.output.finish_reason:
            if self._failure:
                return self._failure
            if self.sequence.error:
                return self._refusal(self.sequence.error)
        last = self.output.close()
        self.result = last.result
        return last

    def _end(self, last: Chunk | ApiError) -> None:
        self.sequence.aborted = True
        self._deliver([(self, last)])

    def _refusal(self, error: DFlashError) -> ApiError:
        return refusal(error, self._target.file.path, status_if_model=500)
