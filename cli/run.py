"""`dflash-gguf run`."""

import sys
from typing import Any

import click

from ..formats.errors import DFlashError, warn
from .answer import answer, probe_advice, show_stats
from .inputs import STDIN, has_unread_input, is_piped, read_input
from .models import open_engine
from .options import generation_options, opening_messages, request_arguments
from .terminal import note, print_json


@click.command("run")
@click.argument("prompt", required=False)
@generation_options
@click.option("--prompt-file", metavar="FILE", help="Text to go before PROMPT; - is a pipe.")
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, without a chat template.")
@click.option("--logprobs", type=int, metavar="N", help="Give logprobs in --json, and N others.")
@click.option("--json", "as_json", is_flag=True, help="Print the text, tokens and timing as JSON.")
def command(prompt: str | None, prompt_file: str | None, as_json: bool, **flags: Any) -> None:
    """Answer one prompt.

    PROMPT is a user message. Without it, or as -, it is read from standard input.
    With --prompt-file, it is an instruction that follows the file's text.
    """
    options = request_arguments(flags)
    text = _prompt_text(prompt, prompt_file, flags["raw"])
    if flags["logprobs"] is not None and not as_json:
        raise DFlashError("--logprobs", "only --json shows them", "Add --json.")
    messages = opening_messages(flags)
    messages.append({"role": "user", "content": text})

    from ..runtime.engine import scheduler_of

    with open_engine(flags) as engine:
        # Reading it would take the lines of a `while read` loop.
        if has_unread_input():
            warn("standard input is not read; to put it before the prompt, add --prompt-file -")
        request = text if flags["raw"] else messages
        # A script gets the text as the model wrote it, unless it has asked for a form.
        shaped = any(flags[name] is not None for name in ("json_schema", "regex", "tools"))
        apart = shaped or (sys.stdout is not None and sys.stdout.isatty())
        result = answer(engine, request, options, show=not as_json, apart=apart)
        keeps_missing = scheduler_of(engine).draft_hits.keeps_missing
    if as_json:
        print_json(result.to_dict())
    if result.finish_reason == "cancelled":
        raise KeyboardInterrupt
    if not as_json:
        show_stats(result)
        if keeps_missing:
            note(probe_advice(flags["target"], flags["draft"]))


def _prompt_text(prompt: str | None, file: str | None, raw: bool) -> str:
    def read(name: str) -> str:
        text = read_input(name, keep_line_ends=raw)
        return text if raw else text.lstrip("\n").rstrip()

    if prompt is None and file is None and is_piped():
        file = STDIN
    if prompt == file == STDIN:
        prompt = None
    parts = [None if file is None else read(file), read(STDIN) if prompt == STDIN else prompt]
    if not any(parts):
        fix = "Give it as an argument, through a pipe, or with --prompt-file."
        raise DFlashError("prompt", "there is none", fix)
    return ("" if raw else "\n\n").join(filter(None, parts))
