"""`dflash-gguf run`."""

import sys
from dataclasses import asdict
from typing import Any

import click

from ..formats.errors import DFlashError
from .answer import answer, show_stats
from .inputs import STDIN, is_piped, read_input
from .options import generation_options, opening_messages, request_arguments, setup_arguments
from .terminal import print_json


@click.command("run")
@click.argument("prompt", required=False)
@generation_options
@click.option("--prompt-file", metavar="FILE", help="Read the prompt from this file.")
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, without a chat template.")
@click.option("--logprobs", type=int, metavar="N", help="Give logprobs in --json, and N others.")
@click.option("--json", "as_json", is_flag=True, help="Print the text, tokens and timing as JSON.")
def command(prompt: str | None, prompt_file: str | None, as_json: bool, **flags: Any) -> None:
    """Answer one prompt.

    PROMPT is a user message. Without it, or as -, it is read from standard input.
    """
    options = request_arguments(flags)
    text = _prompt_text(prompt, prompt_file, flags["raw"])
    if flags["logprobs"] is not None and not as_json:
        raise DFlashError("--logprobs", "only --json shows them", "Add --json.")
    messages = opening_messages(flags)
    messages.append({"role": "user", "content": text})

    from ..runtime.engine import Engine

    with Engine(flags["target"], flags["draft"], **setup_arguments(flags)) as engine:
        request = text if flags["raw"] else messages
        # A script gets the text as the model wrote it, unless it has asked for a form.
        shaped = any(flags[name] is not None for name in ("json_schema", "regex", "tools"))
        apart = shaped or (sys.stdout is not None and sys.stdout.isatty())
        result = answer(engine, request, options, show=not as_json, apart=apart)
    if as_json:
        print_json(asdict(result))
    if result.finish_reason == "cancelled":
        raise KeyboardInterrupt
    if not as_json:
        show_stats(result)


def _prompt_text(prompt: str | None, file: str | None, raw: bool) -> str:
    if prompt is not None and file is not None:
        raise DFlashError("prompt", "it is given twice", "Give PROMPT or --prompt-file.")
    if prompt == STDIN or (prompt is None and file is None and is_piped()):
        file = STDIN
    if file is not None:
        text = read_input(file, keep_line_ends=raw)
        return text if raw else text.lstrip("\n").rstrip()
    if not prompt:
        fix = "Give it as an argument, through a pipe, or with --prompt-file."
        raise DFlashError("prompt", "there is none", fix)
    return prompt
