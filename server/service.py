"""From a request's `Ask` to its running generations: the queue's limit, defaults and routing."""

import asyncio
import logging
from dataclasses import replace
from typing import Any, cast

from starlette.concurrency import run_in_threadpool

from ..formats.errors import DFlashError, printable, warn
from ..runtime.engine import Engine, scheduler_of
from ..runtime.options import MAX_SEED, Messages, Request, SamplingParams
from ..runtime.target.model import LanguageModel
from ..runtime.text.job import Job, prepare
from ..runtime.text.prompts import render, tokenize
from ..runtime.text.tools import read_tools
from .driver import Driver, Generation, Item
from .errors import ApiError
from .exchange import Ask, Json
from .metrics import Metrics, describe

_log = logging.getLogger(__name__)
# llama-server's, so that a file samples alike in both.
_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
# The status that nginx logs for a client that has left.
_CLIENT_LEFT = 499


class Run:
    """The generations of one request, and the items that its client has yet to get."""

    def __init__(self, route: str, generations: list[Generation]) -> None:
        self.route, self.generations = route, generations
        self.items: asyncio.Queue[Item | None] = asyncio.Queue()
        self.unfinished = len(generations)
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

    def __init__(self, engine: Engine, queue: int) -> None:
        self._engine, self.target = engine, scheduler_of(engine).target
        self.name = self.target.file.path.stem
        self._defaults = _sampling_defaults(self.target)
        self._capacity = self.target.parallel + queue
        self._admitted, self._counting = 0, asyncio.Lock()
        self._runs: dict[Generation, Run] = {}
        self.metrics = Metrics(self._running, lambda: self._admitted - self._running())
        loop = asyncio.get_running_loop()
        self.driver = Driver(engine, lambda items: loop.call_soon_threadsafe(self._deliver, items))

    async def start(self, route: str, ask: Ask) -> Run:
        """Queue all of its generations, or none."""
        count = len(ask.prompts) * ask.choices
        self._admit(count)
        try:
            jobs = await run_in_threadpool(self._prepare, ask)
        except BaseException:
            self._admitted -= count
            raise
        run = Run(route, [Generation(self._engine, job, index) for index, job in enumerate(jobs)])
        for generation in run.generations:
            self._runs[generation] = run
            self.driver.add(generation)
        return run

    async def count_tokens(self, ask: Ask) -> int:
        """The length of a chat's prompt, whether or not it fits."""
        self._admit(1)
        try:
            # One at a time, since a huge text takes much memory.
            async with self._counting:
                return await run_in_threadpool(self._count_tokens, ask)
        finally:
            self._admitted -= 1

    def fail_all(self, error: ApiError) -> None:
        """End every request with `error`."""
        for run in self._runs.values():
            run.fail(error)

    def log(self, route: str, status: int, text: str) -> None:
        """A request's one line."""
        self.metrics.requests.labels(status).inc()
        _log.info(printable(f"{route[:100]} {status} {text[:400]}"))

    def _admit(self, count: int) -> None:
        if self.driver.failure:
            raise ApiError(503, self.driver.failure.message)
        if count > self._capacity:
            cause = f"It asks for {count} generations, and the server holds {self._capacity}."
            raise ApiError(400, f"{cause} Send fewer, or raise --queue.", "n")
        if self._admitted + count > self._capacity:
            raise ApiError(429, "The queue is full. Try again shortly.", code="rate_limit_exceeded")
        self._admitted += count

    def _count_tokens(self, ask: Ask) -> int:
        messages, tools = cast(Messages, ask.prompts[0]), read_tools(ask.options["tools"]).offered
        text = render(self.target, messages, self._variables(ask), tools, quote=True)
        return len(tokenize(self.target, text + ask.server_params.prefill))

    def _variables(self, ask: Ask) -> Json:
        """Clients send the same to every model, so those that this one lacks get no warning."""
        mentions = self.target.file.template_mentions
        return {name: value for name, value in ask.template_options.items() if mentions(name)}

    def _running(self) -> int:
        return sum(generation.sequence.slot is not None for generation in self._runs)

    def _prepare(self, ask: Ask) -> list[Job]:
        options = _in_range(self._defaults | ask.options, self.target.size)
        options["template_options"] = self._variables(ask)
        jobs = []
        for prompt in ask.prompts:
            job = prepare(self.target, Request(prompt, **options), ask.server_params)
            jobs += [_for_choice(job, choice) for choice in range(ask.choices)]
        return jobs

    def _deliver(self, items: list[Item]) -> None:
        for generation, item in items:
            run = self._runs[generation]
            if isinstance(item, ApiError):
                run.fail(item)
            else:
                run.items.put_nowait((generation, item))
            if isinstance(item, ApiError) or item.result:
                self._finish(generation)

    def _finish(self, generation: Generation) -> None:
        run = self._runs.pop(generation)
        self._admitted -= 1
        self.metrics.record(generation)
        run.unfinished -= 1
        if run.unfinished:
            return
        run.items.put_nowait(None)
        if run.error:
            self.log(run.route, run.error.status, run.error.message)
        else:
            left = any(g.result and g.result.finish_reason == "cancelled" for g in run.generations)
            self.log(run.route, _CLIENT_LEFT if left else 200, describe(run.generations))


def _sampling_defaults(target: LanguageModel) -> Json:
    defaults: Json = dict(_SAMPLING)
    for name, value in target.file.sampling.items():
        try:
            SamplingParams(**_in_range({name: value}, target.size))
            defaults[name] = value
        except DFlashError as error:
            warn(f"{target.file.path}: its default {name} is not used, since {error.cause}")
    return defaults


def _in_range(options: dict[str, Any], context: int) -> Json:
    """Other servers' -1 in our terms, and a seed of any size."""
    meanings = {"top_k": 0, "penalty_window": context, "seed": None, "max_tokens": None}
    options = options | {name: x for name, x in meanings.items() if options.get(name) == -1}
    if options.get("seed") is not None:
        options["seed"] %= MAX_SEED + 1
    return options


def _for_choice(job: Job, choice: int) -> Job:
    if not choice or job.params.seed is None:
        return job
    return replace(
        job, params=replace(job.params, seed=(job.params.seed + choice) % (MAX_SEED + 1))
    )
