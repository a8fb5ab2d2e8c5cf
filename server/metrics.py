"""What `/metrics` shows, and the log line of a request."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ..runtime.results import Result
from .generation import Generation

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
# Each counter's description, and what a result adds to it.
_COUNTS: dict[str, tuple[str, Callable[[Result], int]]] = {
    "prompt_tokens": ("Prompt tokens, cached ones included", lambda r: r.stats.prompt_tokens),
    "cached_tokens": ("Prompt tokens that were not read again", lambda r: r.stats.cached_tokens),
    "generated_tokens": ("Tokens of answers", lambda r: len(r.tokens)),
    "rounds": ("Verify passes, counted for each generation", lambda r: len(r.stats.round_lengths)),
    "accepted_guesses": ("Guesses that were right", lambda r: r.stats.accepted_guesses),
    "rejected_guesses": ("Guesses that were wrong", lambda r: r.stats.rejected_guesses),
}


class Metrics:
    """A generation is counted when it ends."""

    def __init__(self, running: Callable[[], int], waiting: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        Gauge("dflash_running", "Generations in a slot", registry=registry).set_function(running)
        Gauge("dflash_waiting", "Generations in the queue", registry=registry).set_function(waiting)
        self.requests = Counter("dflash_requests", "By status", ["status"], registry=registry)
        self._counters = [
            (Counter(f"dflash_{name}", description, registry=registry), count)
            for name, (description, count) in _COUNTS.items()
        ]
        self._queue, self._first_token = (
            Histogram(f"dflash_{name}_seconds", description, buckets=_SECONDS, registry=registry)
            for name, description in (("queue", "To a slot"), ("first_token", "To the first token"))
        )

    def record(self, generation: Generation) -> None:
        """Count one that has ended."""
        self._queue.observe(generation.queue_seconds)
        if generation.first_token_seconds is not None:
            self._first_token.observe(generation.first_token_seconds)
        if generation.result:
            for counter, count in self._counters:
                counter.inc(count(generation.result))


def describe(generations: list[Generation]) -> str:
    """How the generations of one request went. Speeds are means over its choices."""
    results = [generation.result for generation in generations if generation.result]
    stats = [result.stats for result in results]
    rounds = [length for s in stats for length in s.round_lengths]
    speed = sum(s.decode_tokens_per_second for s in stats) / len(stats)
    return (
        f"{'/'.join(sorted({result.finish_reason for result in results}))}, "
        f"queued {max(generation.queue_seconds for generation in generations):.2f} s, "
        f"prompt {sum(s.prompt_tokens for s in stats)} "
        f"({sum(s.cached_tokens for s in stats)} cached), "
        f"{sum(len(result.tokens) for result in results)} tokens, {speed:.1f} a second, "
        f"{sum(rounds) / max(len(rounds), 1):.2f} a round"
    )
