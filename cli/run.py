"""`dflash-gguf run`."""

import sys
from typing import Any

import click

from ..formats.errors import DFlashError
from .answer import answer, probe_advice, show_stats
from .inputs import STDIN, claims_stdin, read_input, read_piped
from .models import open_engine
from .options import file_flags, generation_options, opening_messages, request_arguments
from .terminal import note, print_json


@click.command("run")
@click.argument("prompt", required=False)
@generation_options()
@click.option("--prompt-file", metavar="FILE", help="Text to go first in the prompt.")
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, without a chat template.")
@click.option(
    "--logprobs",
    type=int,
    metavar="N",
    help="In --json, give each token's logprob and N alternatives.",
)
@click.option("--prompt-logprobs", is_flag=True, help="Give the prompt's logprobs in --json.")
@click.option("--json", "as_json", is_flag=True, help="Print the text, tokens and timing as JSON.")
def command(prompt: str | None, prompt_file: str | None, as_json: bool, **flags: Any) -> None:
    """Answer one prompt.

    The user's message is the text of --prompt-file, then any text that is piped in, then PROMPT.
    In a loop that reads standard input itself, add < /dev/null.
    """
    if prompt == prompt_file == STDIN:
        prompt = None
    files = {"--prompt-file": prompt_file, "PROMPT": STDIN if prompt == STDIN else None}
    claimed = claims_stdin(files | file_flags(flags))
    options = request_arguments(flags)
    if flags["logprobs"] is not None and not as_json:
        raise DFlashError("--logprobs", "only --json shows them", "Add --json.")
    if flags["prompt_logprobs"] and not as_json:
        raise DFlashError("--prompt-logprobs", "only --json shows them", "Add --json.")
    text = _prompt_text(prompt, prompt_file, flags["raw"], read_pipe=not claimed)
    messages = opening_messages(flags)
    messages.append({"role": "user", "content": text})

    with open_engine(flags) as engine:
        request = text if flags["raw"] else messages
        # A script gets the text as the model wrote it, unless it has asked for a form.
        shaped = any(flags[name] is not None for name in ("json_schema", "regex", "tools"))
        apart = shaped or (sys.stdout is not None and sys.stdout.isatty())
        result = answer(engine, request, options, show=not as_json, apart=apart)
        keeps_missing = engine.scheduler.draft_hits.keeps_missing
    if as_json:
        print_json(result.to_dict())
    if result.finish_reason == "cancelled":
        raise KeyboardInterrupt
    if not as_json:
        show_stats(result)
        if keeps_missing:
            note(probe_advice(flags["target"], flags["draft"]))


def _prompt_text(prompt: str | None, file: str | None, raw: bool, read_pipe: bool) -> str:
    texts = [] if file is None else [read_input(file, keep_line_ends=raw)]
    if prompt == STDIN:
        texts.append(read_input(STDIN, keep_line_ends=raw))
        prompt = None
    elif read_pipe:
        texts.append(read_piped(keep_line_ends=raw))
    parts = [*(text if raw else text.lstrip("\n").rstrip() for text in texts), prompt]
    if not any(parts):
        fix = "Give it as an argument, through a pipe, or with --prompt-file."
        raise DFlashError("prompt", "there is none", fix)
    return ("" if raw else "\n\n").join(filter(None, parts))
