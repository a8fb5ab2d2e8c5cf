"""`dflash-gguf demo`."""

import os
import shlex
from functools import partial
from pathlib import Path

import click

from ..formats.errors import DFlashError, StrPath, printable
from ..formats.prompts import TaskPrompt
from ..runtime.measure.sample_prompts import PROMPTS
from .answer import answer, guessed
from .options import threads_option
from .progress import progress_bar
from .tables import figures
from .terminal import console, note

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFT = Path(__file__).parent / "data" / "demo-draft"

_KINDS = ("code", "explanation")
_TOKENS = 128
_REPEATS = 2


@click.command("demo")
@threads_option
def command(threads: int | None) -> None:
    """Convert, validate and run a small pair.

    The first run downloads SmolLM2-135M-Instruct (270 MB). Later runs need no network.
    """
    target = _converted("target", TARGET, None)
    draft = _converted("draft", DRAFT, target)
    _validate(draft, target)
    _generate(draft, target, threads)
    pair = shlex.join(["--target", str(target), "--draft", str(draft)])
    click.echo(f"\nTalk to it, or put bench in place of chat:\ndflash-gguf chat {printable(pair)}")


def _converted(role: str, source: StrPath, target: Path | None) -> Path:
    from ..convert.cached import CachedFile
    from ..convert.conversion import Conversion
    from ..formats.cache import cache_folder

    file = CachedFile(cache_folder() / "demo" / f"{role}-q8_0.gguf", source, target)
    if file.is_sound():
        note(f"Reusing the {role} in {printable(str(file.path))}")
        return file.path
    if os.path.lexists(file.path):
        note(f"The cached {role} is damaged or out of date")
    note(f"Converting the {role}, {'which ships with dflash-gguf' if target else source}")
    with file.offering_the_old_file(), progress_bar("Converting") as progress:
        file.make(Conversion(source, target, ["q8_0"]), progress)
    return file.path


def _validate(draft: Path, target: Path) -> None:
    from ..validate import check_draft

    report = check_draft(draft, target)
    if not report.ok:
        fault = report.failures[0]
        raise DFlashError(draft, f"{fault.message} ({fault.code})", f"{fault.fix}.")
    engines = ", ".join(name for name, status in report.engines.items() if status == "ok")
    note(f"Validated the pair: no errors, {report.io_mode} IO, runs in {engines}")


def _generate(draft: Path, target: Path, threads: int | None) -> None:
    from ..runtime.engine_core import EngineCore
    from ..runtime.measure.bench import Contender, Name, compare, timed
    from ..runtime.options import EngineArgs

    prompts = {kind: PROMPTS[kind][0] for kind in _KINDS}
    table = figures(
        "Prompt", "Plain tokens/s", "Drafted", "Speed-up", "Tokens a round", "Same text"
    )
    with EngineCore(EngineArgs(target, draft, threads=threads)) as engine:
        click.echo(
            f"\nA code prompt, where drafts do best. {guessed('Accepted guesses')} are green."
        )
        click.secho(f"\n> {prompts['code']}\n", bold=True)
        result = answer(engine, prompts["code"], {"max_tokens": _TOKENS}, colour=True)
        if result.finish_reason == "cancelled":
            raise KeyboardInterrupt
        click.echo()
        contenders: dict[Name, Contender] = {
            1: partial(timed, engine, 1),
            "auto": partial(timed, engine, "auto"),
        }
        for kind, prompt in prompts.items():
            with progress_bar(f"Timing the {kind} prompt") as progress:
                (plain, drafted), _ = compare(
                    contenders, [TaskPrompt(kind, prompt)] * _REPEATS, progress, max_tokens=_TOKENS
                )
            speeds = (f"{setting.tokens_per_second:.1f}" for setting in (plain, drafted))
            ratios = (f"{ratio:.2f}" for ratio in (drafted.speedup, drafted.tokens_per_round))
            table.add_row(kind, *speeds, *ratios, "yes" if drafted.same_text == _REPEATS else "no")
    console().print(table)
    click.echo(f'\nThe second prompt is "{prompts["explanation"]}"')
    click.echo(f"Plain and drafted decoding took turns, {_REPEATS} times each, after a warm-up.")
    click.echo("Both ran on our kernels. `dflash-gguf train` made this draft, on two CPU cores.")
