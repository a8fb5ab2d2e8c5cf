"""The one thread that steps the engine. OpenMP's teams belong to the thread that calls them."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable

from ..formats.errors import DFlashError
from ..runtime.engine_core import EngineCore
from ..runtime.results import Chunk, Result
from ..runtime.text.job import Job
from ..runtime.text.output import OutputBuilder
from .errors import ApiError, internal_error, refusal

_log = logging.getLogger(__name__)
_RETRY_SECONDS = 0.5


class Generation:
    """One choice of a request. Its last item is a chunk with the result, or an error."""

    def __init__(self, engine: EngineCore, job: Job, index: int) -> None:
        self.index, self.prompt = index, job.prompt
        self.submitted = time.perf_counter()
        self.sequence = engine.submit(job)
        self.output = OutputBuilder(self.sequence, job.format)
        self.ended = False
        self.result: Result | None = None
        self.first_token_seconds: float | None = None

    @property
    def queue_seconds(self) -> float:
        """How long it waited for a slot."""
        return (self.sequence.started or time.perf_counter()) - self.submitted


Item = tuple[Generation, Chunk | ApiError]


class Driver:
    """It never waits for a client: `deliver` gets each step's items, in this thread."""

    def __init__(self, engine: EngineCore, deliver: Callable[[list[Item]], object]) -> None:
        self._engine, self._deliver = engine, deliver
        self._target = engine.target
        # What keeps the engine from running at all, such as a model file that has changed.
        self.failure: ApiError | None = None
        self._arrivals: queue.SimpleQueue[Generation | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def add(self, generation: Generation) -> None:
        """From any thread."""
        self._arrivals.put(generation)

    def stop(self) -> None:
        """Return once the pass in progress has ended."""
        self._arrivals.put(None)
        self._thread.join()

    def _run(self) -> None:
        active: list[Generation] = []
        while True:
            with contextlib.suppress(queue.Empty):
                while not (active and self._arrivals.empty()):
                    # An empty step shows whether a failure has passed, as when a copy has ended.
                    generation = self._arrivals.get(
                        timeout=_RETRY_SECONDS if self.failure else None
                    )
                    if generation is None:
                        return
                    active.append(generation)
            items = self._step(active)
            active = [generation for generation in active if not generation.ended]
            if items:
                self._deliver(items)

    def _step(self, active: list[Generation]) -> list[Item]:
        try:
            self._engine.step()
        except DFlashError as error:
            self.failure = ApiError(503, self._refusal(error).message)
            return _fail(active, self.failure)
        except Exception:
            _log.exception("a step failed")
            # Those that only waited go on, since the next step starts with empty caches.
            return _fail([g for g in active if g.sequence.slot] or active, internal_error())
        self.failure = None
        items: list[Item] = []
        for generation in active:
            try:
                items += [(generation, item) for item in self._read(generation)]
            except Exception:
                _log.exception("reading a generation failed")
                items += _fail([generation], internal_error())
        return items

    def _read(self, generation: Generation) -> list[Chunk | ApiError]:
        sequence, output = generation.sequence, generation.output
        items: list[Chunk | ApiError] = []
        while sequence.updates and not output.finish_reason:
            items += output.add(sequence.updates.popleft(), self._target.weights)
        if items and generation.first_token_seconds is None:
            generation.first_token_seconds = time.perf_counter() - generation.submitted
        if output.finish_reason or sequence.aborted:
            items.append(last := output.close())
            generation.result = last.result
        elif sequence.error:
            items.append(self._refusal(sequence.error))
        else:
            return items
        generation.ended = sequence.aborted = True
        return items

    def _refusal(self, error: DFlashError) -> ApiError:
        return refusal(error, self._target.file.path, status_if_model=500)


def _fail(generations: list[Generation], error: ApiError) -> list[Item]:
    for generation in generations:
        generation.ended = generation.sequence.aborted = True
    return [(generation, error) for generation in generations]
