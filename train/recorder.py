"""The target answers prompts in wide batches, and its features go to disk."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from ..cython_ext.openmp import release_team
from ..formats.errors import DFlashError
from ..formats.target.file import TargetFile
from ..formats.target.memory import expert_use
from ..runtime.core.scheduler import Scheduler
from ..runtime.guard import Guard
from ..runtime.loading.devices import runs_on_cpu
from ..runtime.loading.load import context_size, load_alone
from ..runtime.loading.memory import model_footprint
from ..runtime.options import EngineConfig, Request
from ..runtime.planning.planner import Planner
from ..runtime.planning.rows import PassLimits
from ..runtime.sequence import Sequence
from ..runtime.system import free_ram
from ..runtime.text.job import prepare
from .capture import Capture
from .prompts import Asking, Source, said_by
from .shards import Text

# A wider batch is no faster on a CPU, and leaves more answers unfinished at the end.
_MOST_PARALLEL = 32
# For the caches. How much a GPU has free is not known.
_MOST_BYTES, _MOST_GPU_BYTES = 4 << 30, 1 << 30
# An answer that repeats this many tokens is in a loop, which teaches nothing more.
_LOOP = 24


@dataclass
class _Task:
    """One text: first any requests that write its prompt, and then its answer."""

    number: int
    asking: Asking | None
    sequence: Sequence
    # Of what it has written.
    length: int = 0
    phrases: set[int] = field(default_factory=set)


def recording_config(file: TargetFile, config: EngineConfig, longest_text: int) -> EngineConfig:
    """`config` with as many slots as memory comfortably holds."""
    context = context_size(file, config)
    size = min(context, longest_text)
    if file.overrides_for(size) != file.overrides_for(context):
        # Or LongRoPE would take other factors than it will when the draft is run.
        size = file.unscaled_context + 1
    each = model_footprint(file, config, size, 0).caches
    room = min((free_ram() - file.weight_bytes) // 2, _MOST_BYTES)
    room = room if runs_on_cpu(config) else _MOST_GPU_BYTES
    parallel = min(max(room // max(each, 1), 1), _MOST_PARALLEL) if file.shares_cache else 1
    return replace(config, context=size, parallel=parallel)


class Recorder:
    """A loaded target that records the layers `taps`, and up to `window` rows of a prompt."""

    def __init__(
        self, file: TargetFile, config: EngineConfig, taps: tuple[int, ...], window: int
    ) -> None:
        self.target = target = load_alone(file, config, taps)
        self._capture = Capture(target.context, config.slots, window)
        limits = PassLimits(target.chunk, target.max_outputs, 0, target.recurrent)
        planner = Planner(limits, config.parallel, expert_use(file))
        scheduler = Scheduler(target, self._capture, planner)
        self._guard = Guard(
            scheduler, file.paths, target.compute, Scheduler.close, Scheduler.distrust_caches
        )

    def close(self) -> None:
        """Free the target, whose memory training needs."""
        self._guard.close()
        del self.target, self._capture
        release_team()

    def texts(
        self, source: Source, numbers: Iterator[int], go_on: Callable[[], bool]
    ) -> Iterator[Text]:
        """The texts of `numbers`, as they end. Once not `go_on()`, the rest are cut short."""
        tasks: list[_Task] = []
        while go_on():
            while len(tasks) < self.target.parallel:
                number = next(numbers)
                tasks += self._advance(number, source.ask(self.target, number), None)
            self._guard.run(Scheduler.step)
            for task in [task for task in tasks if self._has_ended(task)]:
                tasks.remove(task)
                task.sequence.aborted = True
                if task.asking:
                    said = said_by(self.target, task.sequence.tokens[task.sequence.prompt_length :])
                    tasks += self._advance(task.number, task.asking, said)
                else:
                    yield from self._text(task)
        for task in tasks:
            if not task.asking:
                yield from self._text(task)

    def _advance(self, number: int, asking: Asking, said: str | None) -> list[_Task]:
        """Submit the next request of text `number`, if it has one."""
        try:
            request = next(asking) if said is None else asking.send(said)
        except StopIteration as end:
            return [_Task(number, None, self._submit(end.value))] if end.value else []
        return [_Task(number, asking, self._submit(request))]

    def _submit(self, request: Request) -> Sequence:
        sequence = self._guard.state.submit(prepare(self.target, request), 1, math.inf)
        # The rows that write a prompt stay in the cache for its answer, so they are needed too.
        sequence.uses_draft = True
        return sequence

    def _has_ended(self, task: _Task) -> bool:
        sequence = task.sequence
        if error := sequence.error:
            raise DFlashError(error.subject, error.cause, error.fix)
        sequence.updates.clear()
        if len(sequence.tokens) - sequence.prompt_length == task.length:
            return False
        task.length += 1
        if task.asking:
            return sequence.finished or self.target.marks_message(sequence.tokens[-1])
        phrase = hash(tuple(sequence.tokens[-_LOOP:]))
        loops = phrase in task.phrases
        task.phrases.add(phrase)
        return sequence.finished or loops

    def _text(self, task: _Task) -> Iterator[Text]:
        if text := self._capture.text_of(task.sequence, task.number):
            yield text
