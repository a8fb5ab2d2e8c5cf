"""The one thread that steps the engine. OpenMP's teams belong to the thread that calls them."""

import contextlib
import logging
import queue
import threading

from ..formats.errors import DFlashError
from ..runtime.engine_core import EngineCore
from .errors import ApiError, internal_error, refusal
from .generation import Generation

_log = logging.getLogger(__name__)
_RETRY_SECONDS = 0.5
# How often it looks again while every generation waits for its reader.
_PAUSED_SECONDS = 0.005


class Driver:
    """It waits for no client and for no parser: after each step it only wakes the readers."""

    def __init__(self, engine: EngineCore) -> None:
        self._engine, self._model = engine, engine.target.file.path
        # What keeps the engine from running at all, such as a model file that has changed.
        self.failure: ApiError | None = None
        # Those whose sequences the engine still holds.
        self._active: list[Generation] = []
        self._arrivals: queue.SimpleQueue[Generation | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def add(self, generation: Generation) -> None:
        """From any thread."""
        self._arrivals.put(generation)

    def stop(self) -> None:
        """Return once the pass in progress has ended. Unfinished generations fail."""
        self._arrivals.put(None)
        self._thread.join()

    def _run(self) -> None:
        moved = False
        try:
            while self._take_arrivals(self._patience(moved)):
                moved = self._step()
        finally:
            self._fail(self._active, ApiError(503, "The server is shutting down."))

    def _patience(self, moved: bool) -> float | None:
        """How long to wait for an arrival before the next step."""
        if self._active:
            return 0 if moved else _PAUSED_SECONDS
        # An empty step shows whether a failure has passed, as when a copy has ended.
        return _RETRY_SECONDS if self.failure or self._engine.unsaved else None

    def _take_arrivals(self, seconds: float | None) -> bool:
        """False once it is to stop."""
        with contextlib.suppress(queue.Empty):
            while seconds != 0 or not self._arrivals.empty():
                if (generation := self._arrivals.get(timeout=seconds)) is None:
                    return False
                self._active.append(generation)
                seconds = 0
        return True

    def _step(self) -> bool:
        """Whether another step may have work to do at once."""
        try:
            moved = self._engine.step()
        except DFlashError as error:
            self.failure = ApiError(503, refusal(error, self._model, status_if_model=500).message)
            self._fail(self._active, self.failure)
            return False
        except Exception:
            _log.exception("a step failed")
            # Those that only waited go on, since the next step starts with empty caches.
            running = [generation for generation in self._active if generation.sequence.slot]
            self._fail(running or self._active, internal_error())
            return True
        self.failure = None
        for generation in self._active:
            if generation.sequence.updates or generation.sequence.retired:
                generation.wake()
        self._active = [g for g in self._active if not g.sequence.retired]
        return moved

    def _fail(self, generations: list[Generation], error: ApiError) -> None:
        self._active = [g for g in self._active if g not in generations]
        for generation in generations:
            generation.fail(error)
