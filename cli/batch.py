"""`dflash-gguf batch`."""

import json
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from xxhash import xxh3_64_hexdigest

from ..formats.cache import sample_of
from ..formats.errors import DFlashError, warn
from ..formats.files import user_path
from ..formats.prompts import TaskPrompt, with_system
from ..runtime.options import Request, SamplingParams
from .answer_file import answer_line, open_answers
from .inputs import claims_stdin, read_prompts
from .models import open_engine
from .options import Flags, file_flags, generation_options, parallel_option, request_arguments
from .progress import progress_bar
from .terminal import console, note

if TYPE_CHECKING:
    from ..runtime.engine_core import EngineCore

# Where no bar can show, as in a log, a line is printed this often.
_LINE_SECONDS = 30


@click.command("batch", short_help="Answer a file of prompts.")
@click.argument("file")
@click.option(
    "-o",
    "--output",
    type=user_path,
    metavar="FILE",
    help="Write the answers here. After an interruption, the same command goes on with it.",
)
@click.option("--force", is_flag=True, help="Replace the output, and answer every prompt again.")
@parallel_option
@generation_options()
@click.option("--raw", is_flag=True, help="Continue each prompt as it is, without a chat template.")
@click.option(
    "--logprobs", type=int, metavar="N", help="Give each token's logprob, and N alternatives."
)
def command(file: str, output: Path | None, force: bool, **flags: Any) -> None:
    """Answer each prompt in FILE, several at once, and write JSON Lines in the same order.

    FILE has a prompt on each line, as plain text or as JSON with "prompt", "messages" or "turns".
    Give - to read standard input.
    """
    claims_stdin({"FILE": file} | file_flags(flags))
    options = request_arguments(flags)
    prompts = read_prompts(file)
    _warn_of_own_options(prompts)
    with ExitStack() as stack:
        answers = None
        if output:
            models = map(flags.get, ("target", "draft", "lora", "chat_template_file"))
            _refuse_an_input(output, [file, *models, *file_flags(flags).values()])
            answers = stack.enter_context(open_answers(output, prompts, anew=force))
        engine = stack.enter_context(open_engine(flags))
        settings = _settings(engine, options, flags["system"])
        if answers:
            answers.require_settings(settings)
            if answers.count:
                note(f"[{answers.count} of {len(prompts)} prompts were answered before]")
        rest = prompts[answers.count :] if answers else prompts
        write = answers.append if answers else click.echo
        _answer(engine, rest, options, flags["system"], settings, write)


def _answer(
    engine: "EngineCore",
    prompts: Sequence[TaskPrompt],
    options: Flags,
    system: str | None,
    settings: str,
    write: Callable[[str], None],
) -> None:
    from ..runtime.offline import answer_in_order
    from ..runtime.text.job import prepare, require_answerable
    from ..runtime.text.prompts import context_advice

    asked = [_instructed(prompt, system) for prompt in prompts]
    with progress_bar("Checking the prompts") as progress:
        for done, prompt in enumerate(asked, 1):
            require_answerable(engine.target, prompt, options)
            progress(done, len(asked))

    jobs = (prepare(engine.target, Request(prompt.prompt, **options)) for prompt in asked)
    started = last_line = time.monotonic()
    tokens = cut_off = 0
    has_bar, shares_the_screen = console(stderr=True).is_interactive, console().is_terminal
    with progress_bar("Answering") as progress, closing(answer_in_order(engine, jobs)) as results:
        for done, prompt in enumerate(prompts):
            progress(done, len(prompts))
            try:
                result = next(results)
            except DFlashError as error:
                cause = f"{error.cause}, in the answer to {prompt.origin}"
                raise DFlashError(error.subject, cause, error.fix) from None
            if shares_the_screen and write is click.echo:
                progress(1, 1)
            write(answer_line(prompt, result, settings))
            tokens += len(result.tokens)
            cut_off += result.finish_reason == "context"
            if not has_bar and time.monotonic() > last_line + _LINE_SECONDS:
                note(f"[{done + 1} of {len(prompts)} answered]")
                last_line = time.monotonic()
    if prompts:
        speed = tokens / (time.monotonic() - started)
        note(f"[{len(prompts)} answered, {tokens} tokens, {speed:.1f} a second]")
    if cut_off:
        size = engine.target.size
        advice = context_advice(engine.target, needed=size, wanted=2 * size)
        warn(f"the context was full before {cut_off} of the answers ended; {advice}")


def _instructed(prompt: TaskPrompt, system: str | None) -> TaskPrompt:
    if system is None:
        return prompt
    said = prompt.prompt
    messages = [{"role": "user", "content": said}] if isinstance(said, str) else said
    return replace(prompt, prompt=with_system(messages, system))


def _settings(engine: "EngineCore", options: Flags, system: str | None) -> str:
    """A digest of what decides the answers. A draft, threads and the like only decide the speed."""
    file = engine.target.file
    weights = [sample_of(path) for path in (*file.paths, file.adapter) if path]
    # Without defaults and in a fixed order, so that a release with more options gives the same.
    defaults: Flags = vars(SamplingParams()) | {"logit_bias": {}, "width": options.get("width")}
    deciding = {name: options[name] for name in sorted(options) if options[name] != defaults[name]}
    return xxh3_64_hexdigest(json.dumps([weights, file.chat_template, system, deciding]).encode())


def _warn_of_own_options(prompts: Sequence[TaskPrompt]) -> None:
    options = {field.name for field in fields(SamplingParams)} | {"system", "response_format"}
    for prompt in prompts:
        if ignored := sorted(options & set(prompt.others)):
            warn(f"{prompt.origin}: {', '.join(ignored)} is not read; every line gets the flags")
            options -= set(ignored)


def _refuse_an_input(output: Path, names: Sequence[str | None]) -> None:
    """Not even --force replaces one."""
    for path in map(user_path, filter(None, names)):
        if os.path.exists(path) and os.path.exists(output) and output.samefile(path):  # noqa: PTH110
            raise DFlashError(output, "this is one of the inputs", "Choose another --output.")
