"""`train_draft`: record the target, train a draft on that, and measure it in the engine."""

from collections.abc import Callable
from dataclasses import asdict
from importlib.util import find_spec

from ..convert.conversion import Conversion, write_files
from ..formats.checkpoint.config import Config
from ..formats.checkpoint.zlab_config import spec_of
from ..formats.errors import DFlashError, warn
from ..formats.files import user_path
from ..runtime.engine_core import EngineCore
from ..runtime.options import EngineArgs
from ..runtime.signatures import takes_only_fields_of
from .budget import Budget
from .folder import Folder, Run, opened
from .inputs import Inputs, open_inputs
from .measuring import Speed, measure
from .options import Stage, TrainingArgs, TrainingProgress, TrainingResult
from .recording import record


@takes_only_fields_of(TrainingArgs)
def train_draft(args: TrainingArgs) -> TrainingResult:
    """Train a DFlash draft for `target`, and write its checkpoint to the folder `output`.

    The same call goes on where an earlier one stopped, and more `minutes` add to it. `start` is a
    draft to tune. The other options are those of `dflash-gguf train`.
    """
    require_torch()
    inputs, path = open_inputs(args), user_path(args.output)
    identity = inputs.identity()
    with opened(path) as run:
        run = run or Run(inputs.draft_config(), identity)
        for flag, value in identity.items():
            if run.inputs.get(flag) != value:
                fix = "Give what it had then, or choose another --output and start --from this one."
                raise DFlashError(path, f"its training began with another {flag}", fix)
        budget = Budget(60 * args.minutes, int(args.disk * 2**30))
        return _run_stages(inputs, Folder(path, run), budget, args.progress)


def require_torch() -> None:
    """Found out without the seconds that importing it takes."""
    if not find_spec("torch"):
        raise DFlashError("train", "it needs torch", "Run: pip install 'dflash-gguf[torch]'")


def _run_stages(
    inputs: Inputs,
    folder: Folder,
    budget: Budget,
    progress: Callable[[TrainingProgress], object] | None,
) -> TrainingResult:
    run = folder.run
    spec = spec_of(Config(folder.run_path, run.config))

    def report(stage: Stage, tokens: int, tokens_per_round: float | None) -> None:
        if progress:
            times = folder.seconds, budget.seconds
            progress(TrainingProgress(stage, *times, tokens, tokens_per_round))

    tokens = record(inputs, spec, folder, budget, lambda n: report("recording", n, None))
    # A run that was stopped just before its end has no time left, but still has to end.
    has_time = folder.seconds < budget.training_end or budget.seconds == run.budget
    if (has_time and budget.seconds > run.finished_budget) or not folder.has_checkpoint:
        from .loop import train

        train(inputs, spec, folder, budget, lambda latest: report("training", tokens, latest))
    else:
        spent = f"{folder.seconds / 60:.1f} minutes are spent"
        warn(f"{folder.path}: {spent}, so the draft is only measured; give more --minutes to go on")
    assert run.tokens_per_round is not None
    deadline = folder.seconds + budget.measuring

    def go_on() -> bool:
        report("measuring", tokens, run.tokens_per_round)
        return folder.seconds < deadline

    go_on()
    speed = _convert_and_measure(inputs, folder, go_on)
    return TrainingResult(
        checkpoint=folder.path,
        draft=folder.gguf_path,
        minutes=folder.seconds / 60,
        recorded_tokens=tokens,
        start_tokens_per_round=run.start_tokens_per_round,
        tokens_per_round=run.tokens_per_round,
        **asdict(speed),
    )


def _convert_and_measure(inputs: Inputs, folder: Folder, go_on: Callable[[], bool]) -> Speed:
    target = inputs.target.path
    # An absolute path, which cannot be taken for a name on the hub.
    conversion = Conversion(folder.path.absolute(), target, ["q8_0"], for_own_use=True)
    [draft] = write_files(conversion.plan(), folder.gguf_path, force=True, progress=None)
    with EngineCore(EngineArgs(target, draft, **vars(inputs.engine))) as engine:
        return measure(engine, inputs.source, go_on)
