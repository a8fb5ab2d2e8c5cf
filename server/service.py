"""From a request's `Ask` to its running generations: the queue's limit, and routing."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from starlette.concurrency import run_in_threadpool

from ..formats.errors import printable
from ..runtime.engine_core import EngineCore
from ..runtime.options import MAX_SEED
from ..runtime.results import Chunk
from ..runtime.text.job import Job, prepare
from .connections import Connection
from .defaults import Defaults
from .driver import Driver
from .errors import ApiError, client_left
from .exchange import Ask
from .generation import Generation, Item
from .limits import Limits
from .metrics import Metrics, describe

T = TypeVar("T")

_log = logging.getLogger(__name__)
# How many requests are prepared at once. Each may start a sandbox process.
MAX_PREPARING = 16


class RequestState:
    """The generations of one request, and the items that its client has yet to get."""

    def __init__(self, connection: Connection, generations: list[Generation]) -> None:
        self.connection, self.generations = connection, generations
        self.items: asyncio.Queue[Item | None] = asyncio.Queue()
        self.finished = 0
        self.error: ApiError | None = None

    def abort(self) -> None:
        """Free its slots in the next step."""
        for generation in self.generations:
            generation.sequence.aborted = True

    def fail(self, error: ApiError) -> None:
        """End it with `error`, unless it has one."""
        if not self.error:
            self.error = error
            self.items.put_nowait((self.generations[0], error))
        self.abort()


class Service:
    """It lives in the event loop. Prompts are prepared in a pool, and run by the driver."""

    def __init__(
        self,
        engine: EngineCore,
        defaults: Defaults,
        queue: int,
        connections: int,
        alias: str | None,
    ) -> None:
        self._engine, self.target = engine, engine.target
        self.name = alias or self.target.file.path.stem
        self.draft_name = engine.draft_path.stem if engine.draft_path else None
        self.defaults = defaults
        self.limits = Limits(connections, self.target.parallel + queue, self.target.size)
        self._preparers, self._tokenizer = asyncio.Semaphore(MAX_PREPARING), asyncio.Lock()
        self._preparing = 0
        self._runs: dict[Generation, RequestState] = {}
        self.metrics = Metrics(self._running, self._waiting)
        self._loop = asyncio.get_running_loop()
        self.driver = Driver(engine)

    async def start(self, connection: Connection, ask: Ask) -> RequestState:
        """Queue all of its generations, or none."""
        with self._admit(connection, len(ask.prompts) * ask.choices):
            jobs = await self._in_pool(connection, partial(self._prepare, connection, ask))
        if jobs[0].params.prompt_logprobs:
            self._admit_scoring(connection, jobs)
        run = RequestState(connection, [])
        try:
            for index, job in enumerate(jobs):
                run.generations.append(
                    Generation(self._engine, job, index, self._post, ask.is_enough)
                )
        except BaseException:
            run.abort()
            raise
        for generation in run.generations:
            self._runs[generation] = run
            self.driver.add(generation)
        return run

    async def tokenizing(self, connection: Connection, work: Callable[[], T]) -> T:
        """Do `work` on a text that need not fit the context. It takes a place in the queue."""
        with self._admit(connection, 1):
            # One at a time, since a huge text takes much memory.
            async with self._tokenizer:
                return await self._in_pool(connection, work)

    def fail_all(self, error: ApiError) -> None:
        """End every request with `error`."""
        for run in self._runs.values():
            run.fail(error)

    def log(self, route: str, status: int, text: str) -> None:
        """A request's one line."""
        self.metrics.requests.labels(status).inc()
        _log.info(printable(f"{route[:100]} {status} {text[:400]}"))

    def log_run(self, route: str, run: RequestState) -> None:
        """The line of a request whose generations have ended, once its answer is sent or lost."""
        if run.error:
            self.log(route, run.error.status, run.error.message)
        else:
            status = client_left(run.connection.dropped).status if run.connection.lost else 200
            self.log(route, status, describe(run.generations))

    @contextmanager
    def _admit(self, connection: Connection, count: int) -> Iterator[None]:
        """The request keeps its places in the queue until its answer has been sent."""
        if self.driver.failure:
            raise ApiError(503, self.driver.failure.message)
        if count > (size := self.limits.generations.size):
            cause = f"It asks for {count} generations, and the server holds {size}."
            raise ApiError(400, f"{cause} Send fewer, or raise --queue.", "n")
        self.limits.generations.take(connection, count)
        self._preparing += count
        try:
            yield
        finally:
            self._preparing -= count

    def _admit_scoring(self, connection: Connection, jobs: list[Job]) -> None:
        count = sum(len(job.prompt) * (1 + (job.params.logprobs or 0)) for job in jobs)
        if count > (size := self.limits.logprobs.size):
            cause = f"Its prompts have {count} logprobs, and the server holds {size}."
            raise ApiError(400, f"{cause} Send fewer prompts, or lower n or logprobs.", "logprobs")
        self.limits.logprobs.take(connection, count)

    async def _in_pool(self, connection: Connection, work: Callable[[], T]) -> T:
        async with self._preparers:
            _require_client(connection)
            done = await run_in_threadpool(work)
        _require_client(connection)
        return done

    def _running(self) -> int:
        return sum(generation.sequence.slot is not None for generation in self._runs)

    def _waiting(self) -> int:
        return self._preparing + len(self._runs) - self._running()

    def _prepare(self, connection: Connection, ask: Ask) -> list[Job]:
        jobs, group = [], object()
        for prompt in ask.prompts:
            _require_client(connection)
            job = replace(prepare(self.target, self.defaults.request(ask, prompt)), group=group)
            jobs += [_for_choice(job, choice) for choice in range(ask.choices)]
        return jobs

    def _post(self, items: list[Item]) -> None:
        """From a reader's thread, which a slow parse can keep alive after the loop has closed."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._deliver, items)

    def _deliver(self, items: list[Item]) -> None:
        for generation, item in items:
            run = self._runs[generation]
            if isinstance(item, ApiError):
                run.fail(item)
            elif not run.error:
                self._hold(run, generation, item)
            if isinstance(item, ApiError) or item.result:
                self._finish(generation)

    def _hold(self, run: RequestState, generation: Generation, chunk: Chunk) -> None:
        """An answer's logprobs count as they come, since most end long before `max_tokens`."""
        try:
            if chunk.logprob:
                self.limits.logprobs.take(run.connection, 1 + len(chunk.logprob.top))
            run.items.put_nowait((generation, chunk))
        except ApiError as error:
            run.fail(ApiError(error.status, error.message, "logprobs", error.code))

    def _finish(self, generation: Generation) -> None:
        run = self._runs.pop(generation)
        self.metrics.record(generation)
        run.finished += 1
        if run.finished == len(run.generations):
            run.items.put_nowait(None)


def _require_client(connection: Connection) -> None:
    if connection.lost:
        raise client_left(connection.dropped)


def _for_choice(job: Job, choice: int) -> Job:
    if not choice or job.params.seed is None:
        return job
    return replace(
        job, params=replace(job.params, seed=(job.params.seed + choice) % (MAX_SEED + 1))
    )
