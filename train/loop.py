"""Training until the budget's end, with its saves and its looks at the held-out answers."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from ..formats.draft.spec import DraftSpec
from ..formats.errors import DFlashError
from ..runtime.heap import keeping_freed_memory
from ..runtime.system import default_threads
from .budget import Budget
from .checkpoint import as_tensors, read_checkpoint, write_checkpoint
from .dataset import Recording
from .folder import Folder
from .inputs import Inputs
from .trainer import Trainer

_WARM_UP = 0.03
# Saves may take this share of the time. So may the looks, of which there are at most so many.
_CHORE_SHARE, _MOST_LOOKS = 0.03, 20


def train(
    inputs: Inputs,
    spec: DraftSpec,
    folder: Folder,
    budget: Budget,
    report: Callable[[float | None], None],
) -> None:
    """Leave the best draft in `folder`. `report` gets the latest held-out tokens a round."""
    run = folder.run
    with keeping_freed_memory(), _torch_set_up(inputs) as device:
        best = read_checkpoint(folder)
        given = as_tensors(inputs.start.weights) if inputs.start else None
        recording = Recording.of(folder.shards())
        trainer = Trainer(spec, inputs.target, recording, best or given, device)
        if folder.state_path.exists():
            trainer.restore(folder.state_path)

        # Both are measured on each run, since more answers may be held out by now.
        latest, look_seconds = None, 0.0
        if given:
            latest = run.start_tokens_per_round = trainer.tokens_per_round(given)
        if best:
            latest = trainer.tokens_per_round(best)
        run.tokens_per_round = latest
        if given and not best:
            write_checkpoint(folder, given)
        del best, given

        def look() -> None:
            nonlocal latest, look_seconds
            began, weights = time.monotonic(), trainer.weights(torch.bfloat16)
            latest = trainer.tokens_per_round(weights)
            look_seconds = time.monotonic() - began
            if not folder.has_checkpoint or latest >= (run.tokens_per_round or 0):
                run.tokens_per_round = latest
                write_checkpoint(folder, weights)

        def save() -> None:
            folder.write(folder.state_path, trainer.encode_state())

        if run.budget != budget.seconds:
            run.budget, run.leg_start = budget.seconds, folder.seconds
        length = max(budget.training_end - run.leg_start, 1e-3)
        chores = [_Chore(save, budget.between_saves), _Chore(look, length / _MOST_LOOKS)]
        # Or after a kill, the first checkpoint would be taken for a draft to tune.
        save()
        try:
            while True:
                report(latest)
                trainer.step(_rate((folder.seconds - run.leg_start) / length))
                if folder.seconds + look_seconds >= budget.training_end:
                    break
                for chore in chores:
                    chore.do_if_due()
        except KeyboardInterrupt:
            save()
            raise
        look()
        run.finished_budget = budget.seconds
        save()
        report(latest)


def _rate(done: float) -> float:
    """A short warm-up, and then a straight line down to nothing."""
    return max(min(done / _WARM_UP, 1 - done), 0.01)


class _Chore:
    """Work that is done every so many seconds, or less often if it is slow."""

    def __init__(self, work: Callable[[], None], every: float) -> None:
        self._work, self._every = work, every
        self._due = time.monotonic() + every

    def do_if_due(self) -> None:
        if (began := time.monotonic()) >= self._due:
            self._work()
            self._due = began + max(self._every, (time.monotonic() - began) / _CHORE_SHARE)


@contextmanager
def _torch_set_up(inputs: Inputs) -> Iterator[torch.device]:
    """The device to train on. The caller's own use of torch stays as it was."""
    on_gpu = torch.cuda.is_available() and inputs.engine.gpu_layers != 0
    threads = torch.get_num_threads()
    torch.set_num_threads(inputs.engine.threads or default_threads())
    try:
        with torch.random.fork_rng([0] if on_gpu else []), torch.enable_grad():
            yield torch.device("cuda" if on_gpu else "cpu")
    except torch.OutOfMemoryError:
        fix = "Free the GPU's memory, or train on the CPU with --gpu-layers 0."
        raise DFlashError(inputs.target.path, "memory ran out while training", fix) from None
    finally:
        torch.set_num_threads(threads)
