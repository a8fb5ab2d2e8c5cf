"""Many requests that are all known beforehand, answered in shared passes by one thread."""

from collections.abc import Generator, Iterable

from ..cython_ext.openmp import release_team
from ..formats.errors import DFlashError
from .engine_core import EngineCore
from .output import OutputBuilder
from .results import Result
from .sequence import Sequence
from .text.job import Job

# While one long answer holds up the order, each slot may finish this many later ones.
_MOST_AHEAD = 16


def answer_in_order(engine: EngineCore, jobs: Iterable[Job]) -> Generator[Result, None, None]:
    """A result for each job. A job that fails raises in its turn, after the results before it."""
    parallel, waiting = engine.target.parallel, iter(jobs)
    # Those that have begun and are not yet handed out, in order.
    begun: list[tuple[Sequence, OutputBuilder]] = []
    running: list[tuple[Sequence, OutputBuilder]] = []
    try:
        while True:
            while len(running) < parallel and len(begun) < _MOST_AHEAD * parallel:
                if (job := next(waiting, None)) is None:
                    break
                sequence = engine.submit(job)
                running.append((sequence, OutputBuilder(sequence, job.format)))
                begun.append(running[-1])
            if not begun:
                return
            engine.step()
            running = [pair for pair in running if _goes_on(engine, *pair)]
            while begun and begun[0] not in running:
                sequence, output = begun.pop(0)
                if not output.finish_reason and (error := sequence.error):
                    raise DFlashError(error.subject, error.cause, error.fix)
                result = output.close().result
                assert result is not None
                yield result
    finally:
        for sequence, _ in running:
            sequence.aborted = True
        release_team()


def _goes_on(engine: EngineCore, sequence: Sequence, output: OutputBuilder) -> bool:
    """Read what the last step added. Only its reader knows of a stop string."""
    while sequence.updates and not output.finish_reason:
        output.add(sequence.updates.popleft(), engine.target.weights)
    if output.finish_reason:
        engine.save(sequence)
    return not (output.finish_reason or sequence.error)
