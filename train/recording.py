"""Recording for its share of the budget, a shard at a time."""

import time
from collections.abc import Callable
from contextlib import closing

from ..formats.draft.spec import DraftSpec
from ..formats.errors import DFlashError, warn
from ..runtime.checks import native_errors
from ..runtime.loading.load import load_alone
from .budget import Budget, require_memory, require_room
from .dataset import Recording
from .design import context_rows
from .folder import Folder
from .inputs import Inputs
from .prompts import Source
from .recorder import Recorder, recording_config
from .shards import Text, encode_shard, row_bytes

_SHARD_BYTES = 32 << 20
_TIMED_ROWS = 32


def record(
    inputs: Inputs, spec: DraftSpec, folder: Folder, budget: Budget, report: Callable[[int], None]
) -> int:
    """Add what the budget has time and room for. Returns, and reports, the answers' tokens."""
    recording = Recording.of(folder.shards())
    room = budget.disk - sum(path.stat().st_size for path in folder.shards())

    def seconds_left() -> float:
        left = budget.recording_left(folder.run.recording_seconds, folder.seconds)
        return left if left or _can_train_on(recording) else budget.recording

    if room > min(_SHARD_BYTES, budget.disk / 4) and seconds_left():
        source = inputs.source
        if not recording.tokens:
            require_memory(inputs.target, spec)
        longest, rows_per_second = _try_target(inputs, source)
        if not recording.tokens:
            budget.require_enough(spec, rows_per_second)
        expected = seconds_left() * rows_per_second * row_bytes(spec.feature_size)
        require_room(folder.run_path.parent, spec, min(expected, room))
        config = recording_config(inputs.target, inputs.engine, longest)
        recorder = Recorder(inputs.target, config, spec.target_layer_ids, context_rows(spec))
        with closing(recorder), closing(_Writer(folder, budget, room)) as writer:
            deadline, earlier = folder.seconds + seconds_left(), recording.tokens

            def go_on() -> bool:
                report(earlier + writer.tokens)
                # A short budget may be over before the first answer is.
                grace = 0 if earlier + writer.tokens else budget.seconds
                return folder.seconds < deadline + grace and not writer.is_full

            for text in recorder.texts(source, recording.numbers_to_record(), go_on):
                writer.add(text)
        if writer.is_full:
            warn(f"{folder.path}: the recording has filled --disk, so training starts early")
        recording = Recording.of(folder.shards())
    if not _can_train_on(recording):
        cause = f"only {len(recording.texts)} answers were recorded, which is too few to train on"
        fix = "Give more --minutes or --disk, or prompts that get longer answers."
        raise DFlashError(folder.path, cause, fix)
    return recording.tokens


def _can_train_on(recording: Recording) -> bool:
    return all(part.tokens for part in recording.split())


def _try_target(inputs: Inputs, source: Source) -> tuple[int, float]:
    """Check the prompts. Returns the longest text's tokens, and the rows that a second runs."""
    target = load_alone(inputs.target, inputs.engine)
    longest = source.longest(target) + inputs.options["max_tokens"]
    rows, seconds = min(_TIMED_ROWS, target.size), []
    with native_errors(inputs.target.path, "running it", "Try another file."):
        # The first pass also repacks the weights.
        for _ in range(3):
            started = time.perf_counter()
            list(target.feed(target.slots[0], [0] * rows, rows))
            seconds.append(time.perf_counter() - started)
            target.wipe()
    return longest, rows / min(seconds)


class _Writer:
    """Gathers texts into shards of `room` bytes in all, and counts the time as recording's."""

    def __init__(self, folder: Folder, budget: Budget, room: int) -> None:
        self._folder, self._budget, self._room = folder, budget, room
        self._waiting: list[Text] = []
        self._waiting_bytes, self._saved = 0, folder.seconds
        self.tokens, self.is_full = 0, False
        folder.save_run()

    def add(self, text: Text) -> None:
        if self._waiting_bytes + text.nbytes > self._room:
            self.is_full = True
            return
        self._waiting.append(text)
        self._waiting_bytes += text.nbytes
        self.tokens += text.answer_length
        is_due = self._folder.seconds > self._saved + self._budget.between_saves
        if is_due or self._waiting_bytes >= _SHARD_BYTES:
            self._save()

    def close(self) -> None:
        self._save()

    def _save(self) -> None:
        folder, texts, now = self._folder, self._waiting, self._folder.seconds
        folder.run.recording_seconds += now - self._saved
        self._waiting, self._waiting_bytes, self._saved = [], 0, now
        if texts:
            shard = encode_shard(texts)
            self._room -= len(shard)
            folder.add_shard(shard)
        else:
            folder.save_run()
