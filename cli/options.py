"""The flags that several commands share, and what they mean to the runtime."""

import json
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any, TypeVar

import click

from ..formats.errors import DFlashError, warn
from ..runtime.options import (
    CACHE_TYPES,
    EFFORTS,
    KERNELS,
    THINKING,
    EngineArgs,
    EngineConfig,
    SamplingParams,
    Width,
)
from .inputs import read_input, read_json_input

F = TypeVar("F", bound=Callable[..., Any])
Key = TypeVar("Key")
Value = TypeVar("Value")
Flags = dict[str, Any]

_PARALLEL = 4
_FLASH_ATTENTION = {"on": True, "off": False, "auto": None}


def width(text: str) -> Width:
    """The type of `--width`. Its range is the runtime's to check."""
    try:
        return "auto" if text == "auto" else int(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is neither auto nor a whole number") from None


def count_or_default(*defaults: str) -> Callable[[str | int], int | None]:
    """The type of a flag for which llama.cpp has these words or numbers to mean the default."""

    def integer(text: str | int) -> int | None:
        try:
            return None if text in defaults else int(text)
        except ValueError:
            # click reads an unknown flag of llama.cpp's, such as -ctk, as -c with the value tk.
            hint = ". If that is the end of a longer flag, this command lacks that flag"
            cause = f"{text!r} is not a whole number{hint * str(text).isalpha()}"
            raise click.BadParameter(cause) from None

    return integer


def _together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def _number(flag: str, help: str, show_default: bool = True) -> Callable[[Any], Any]:
    """An option with the type of its field. It is None unless it is given."""
    name = flag.removeprefix("--").replace("-", "_")
    default = getattr(SamplingParams if hasattr(SamplingParams, name) else EngineConfig, name)
    return click.option(
        flag,
        type=type(default),
        metavar="N" if isinstance(default, int) else "X",
        help=f"{help}  [default: {default}]" if show_default else help,
    )


target_option = click.option(
    "-m",
    "--target",
    required=True,
    metavar="MODEL",
    help="The model whose text you want: a GGUF's path, owner/repo:Q4_K_M on Hugging Face, "
    "or a checkpoint's folder or id.",
)
draft_option = click.option(
    "-md",
    "--draft",
    metavar="MODEL",
    help="The model that guesses: a DFlash draft, an MTP or EAGLE-3 head, or any small model. "
    "auto takes the best that is known. With none, guesses are copied from the text.  "
    "[default: the target's MTP head, or else none]",
)
threads_option = click.option(
    "-t",
    "--threads",
    type=count_or_default("-1"),
    metavar="N",
    help="CPU threads.  [default: one for each physical core]",
)
lora_option = click.option(
    "--lora", metavar="FILE", help="A LoRA adapter's GGUF, to apply to the target."
)
gpu_layers_option = click.option(
    "-ngl",
    "--gpu-layers",
    type=count_or_default("all", "auto"),
    metavar="N",
    help="How many of the target's layers run on the GPU.  [default: all]",
)
context_option = click.option(
    "-c",
    "--context",
    type=count_or_default("0"),
    metavar="N",
    help="The most tokens of a prompt and its answer together.  "
    "[default: the target's, at most 4096; serve takes what memory holds]",
)
parallel_option = click.option(
    "-np",
    "--parallel",
    type=count_or_default("-1"),
    callback=lambda _ctx, _param, count: _PARALLEL if count is None else count,
    metavar="N",
    help=f"How many generations run at once.  [default: {_PARALLEL}]",
)
device_option = click.option(
    "--device",
    "devices",
    multiple=True,
    metavar="NAME",
    help="A device to run on, such as CUDA0 or CPU. Repeatable.",
)
width_option = click.option(
    "--width",
    type=width,
    metavar="auto|N",
    default="auto",
    show_default=True,
    help="Tokens that the target checks in each pass. auto chooses by measured speed, "
    "and 1 turns speculation off.",
)
thinking_option = click.option(
    "--thinking/--no-thinking",
    default=None,
    help="Turn the model's reasoning on or off, if its chat template has that switch.",
)
template_file_option = click.option(
    "--chat-template-file", metavar="FILE", help="A Jinja template to use in place of the model's."
)

setup_options = _together(
    context_option,
    _number(
        "--draft-context", "The most tokens of a text that a DFlash draft or small model sees."
    ),
    lora_option,
    threads_option,
    click.option(
        "--kernels",
        type=click.Choice(KERNELS),
        default=EngineConfig.kernels,
        show_default=True,
        metavar="auto|ggml|SET",
        help="ggml turns our own CPU kernels off. A name such as avx2 picks their instruction set.",
    ),
    click.option(
        "--cache-type",
        type=click.Choice(list(CACHE_TYPES), case_sensitive=False),
        default=EngineConfig.cache_type,
        show_default=True,
        help="The type of the target's and the draft's K/V caches.",
    ),
    click.option(
        "--flash-attention",
        type=click.Choice(list(_FLASH_ATTENTION)),
        default="auto",
        show_default=True,
        callback=lambda _ctx, _param, choice: _FLASH_ATTENTION[choice],
        help="Use the fused attention kernel.",
    ),
    gpu_layers_option,
    device_option,
    click.option(
        "--rpc",
        multiple=True,
        metavar="HOST:PORT",
        help="A worker that runs some of the target's layers. Repeatable.",
    ),
)


def generation_options(show_defaults: bool = True) -> Callable[[F], F]:
    """The flags of `run`, `chat`, `batch` and `serve`. The last has other defaults for sampling."""
    number = partial(_number, show_default=show_defaults)
    return _together(
        target_option,
        draft_option,
        width_option,
        click.option(
            "-n",
            "--max-tokens",
            type=count_or_default("-1"),
            metavar="N",
            help="Cut an answer off after this many tokens.",
        ),
        click.option(
            "--min-tokens", type=int, metavar="N", help="Let no answer end before this many tokens."
        ),
        click.option(
            "--ignore-eos", is_flag=True, default=None, help="Never let the model end its answer."
        ),
        click.option("--system", metavar="TEXT", help="A system message."),
        thinking_option,
        click.option(
            "--reasoning-effort",
            type=click.Choice(EFFORTS),
            metavar="LEVEL",
            help=f"One of {', '.join(EFFORTS)}. The template gets the nearest that it has.",
        ),
        click.option(
            "--reasoning-budget",
            type=click.IntRange(-1),
            metavar="N",
            help="Close the reasoning after this many tokens; -1 is no limit.",
        ),
        template_file_option,
        click.option(
            "--template-option",
            multiple=True,
            metavar="NAME=VALUE",
            help="Set a variable of the chat template to JSON or text. Repeatable.",
        ),
        click.option(
            "--stop",
            multiple=True,
            metavar="TEXT",
            help="End the answer before this text. Repeatable.",
        ),
        click.option("--grammar", metavar="FILE", help="Keep the answer to this GBNF grammar."),
        click.option("--json-schema", metavar="FILE", help="Keep the answer to this JSON Schema."),
        click.option(
            "--regex", metavar="PATTERN", help="Keep the answer to this regular expression."
        ),
        click.option(
            "--tools", metavar="FILE", help="A JSON list of functions that the model may call."
        ),
        click.option(
            "--tool-choice",
            metavar="auto|none|required|NAME",
            help="Whether the model has to call a function, or which one.",
        ),
        click.option(
            "--parallel-tool-calls/--no-parallel-tool-calls",
            default=None,
            help="Whether one answer may make several calls.",
        ),
        click.option(
            "--logit-bias",
            multiple=True,
            metavar="ID=X",
            help="Add X to a token's logit. Repeatable.",
        ),
        number("--temperature", "How random the answer is. 0 always takes the likeliest token."),
        number("--top-k", "Sample from this many of the likeliest tokens; 0 is all."),
        number("--top-p", "Sample from the likeliest tokens, up to this total probability."),
        number("--min-p", "Drop tokens with less than this share of the top probability."),
        number("--repeat-penalty", "Divide the logits of recent tokens by this."),
        number("--frequency-penalty", "Lower a token's logit by this for each recent use."),
        number("--presence-penalty", "Lower the logits of recent tokens by this."),
        number("--penalty-window", "How many tokens count as recent."),
        click.option("--seed", type=int, metavar="N", help="Make sampling repeatable."),
        click.option(
            "--prompt-cache",
            metavar="DIR",
            help="Keep conversations in this folder, so that a later run need not read them again.",
        ),
        click.option(
            "--prompt-cache-size",
            type=float,
            metavar="GIB",
            help=f"The prompt cache's limit.  [default: {EngineArgs.prompt_cache_size:g}]",
        ),
        setup_options,
    )


def setup_arguments(flags: Flags) -> Flags:
    """The keyword arguments of `Engine` that say where and how the models run."""
    return {field.name: flags[field.name] for field in fields(EngineConfig) if field.name in flags}


def file_flags(flags: Flags) -> dict[str, str | None]:
    """The file that each of the generation flags reads."""
    names = ("grammar", "json_schema", "tools")
    return {f"--{name.replace('_', '-')}": flags[name] for name in names}


def request_arguments(flags: Flags) -> Flags:
    """The options of a `Request` that were given, checked before a model is loaded."""
    arguments = {
        field.name: flags[field.name] for field in fields(SamplingParams) if field.name in flags
    }
    if flags["grammar"] is not None:
        arguments["grammar"] = read_input(flags["grammar"])
    for name in ("json_schema", "tools"):
        if flags[name] is not None:
            arguments[name] = read_json_input(flags[name])
    arguments["logit_bias"] = _last_of_each("--logit-bias", [*map(_bias, flags["logit_bias"])])
    thinking = [] if flags["thinking"] is None else [(THINKING, flags["thinking"])]
    variables = _last_of_each(
        "--template-option", [*map(_template_variable, flags["template_option"]), *thinking]
    )
    if flags["reasoning_budget"] == -1:
        arguments["reasoning_budget"] = None
    arguments["template_options"] = variables or None
    _refuse_contradictions(flags, variables)
    arguments = {name: value for name, value in arguments.items() if value is not None}
    SamplingParams(**arguments)
    return arguments


def _refuse_contradictions(flags: Flags, variables: Flags) -> None:
    of_a_chat = "system", "chat_template_file", "reasoning_effort"
    has_budget = flags["reasoning_budget"] not in (None, -1)
    if flags.get("raw") and (
        variables or has_budget or any(flags[x] is not None for x in of_a_chat)
    ):
        fix = "Leave out --system and the flags for reasoning and the template, or --raw."
        raise DFlashError("--raw", "a raw prompt does not go through the chat template", fix)
    effort, thinking = flags["reasoning_effort"], flags["thinking"]
    if effort is not None and thinking == (effort == "none"):
        other = "--thinking" if thinking else "--no-thinking"
        raise DFlashError("--reasoning-effort", f"{effort} contradicts {other}", "Leave one out.")


def opening_messages(flags: Flags) -> list[dict[str, object]]:
    """What comes before the user's first message."""
    return [] if flags["system"] is None else [{"role": "system", "content": flags["system"]}]


def _last_of_each(flag: str, pairs: list[tuple[Key, Value]]) -> dict[Key, Value]:
    kept = dict(pairs)
    for key in dict.fromkeys(key for key, value in pairs if value != kept[key]):
        warn(f"{flag} sets {key} more than once, and only {kept[key]!r} counts")
    return kept


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise DFlashError("--logit-bias", f"{text!r} is not ID=X", "Write it like 42=-5.") from None


def _template_variable(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        fix = "Write it like reasoning_effort=low."
        raise DFlashError("--template-option", f"{text!r} is not NAME=VALUE", fix)
    try:
        # To a template, the text "False" would be true.
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except (ValueError, RecursionError):
        return name, value
