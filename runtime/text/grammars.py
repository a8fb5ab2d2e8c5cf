"""The Lark grammar of a constrained reply: any reasoning, then the answer or the tool calls."""

import json
import re
from collections.abc import Mapping

from llguidance import regex_to_lark

from ...cython_ext.model import Model
from ..options import SamplingParams
from .families import CHANNEL, END, FINAL, GPT_OSS, MESSAGE, START
from .reply import ReplyFormat
from .schemas import enforceable, unwrapped
from .tools import Tool

# With fixed spacing more tokens are forced, and a model cannot fill its answer with blanks.
_SPACING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
# A tool's schema was written to describe, so what cannot be enforced in it is passed over.
_LENIENT = {"lenient": True, "coerce_one_of": True}


def reply_grammar(model: Model, params: SamplingParams, format: ReplyFormat) -> str:
    """For a request with `json_schema`, `regex` or a required tool."""
    rules, answers = [], []
    if not format.tools.required:
        channel = _literal(model, FINAL) if format.family is GPT_OSS else ""
        if params.json_schema is not None:
            rules.append(f"content: {_json(unwrapped(params.json_schema))}")
        else:
            rules.append(f"content: /{regex_to_lark(params.regex or '', 'dw')}/")
        answers.append(f"{channel} content")
    if tools := format.tools.allowed:
        rules += [f"call_{i}: {_call(model, format, tool, i)}" for i, tool in enumerate(tools)]
        rules += [f"arguments_{i}: {_arguments(tool)}" for i, tool in enumerate(tools)]
        rules.append("call: " + " | ".join(f"call_{i}" for i in range(len(tools))))
        several = format.tools.parallel and format.family.parallel_calls
        answers.append(r'call ("\n" call)*' if several else "call")
    rules.append("answer: " + " | ".join(answers))
    if not (format.in_reasoning or format.may_reason):
        return "\n".join(["start: answer", *rules])
    opening, closing = format.family.think
    gap = f"{START}assistant" if closing == END else format.gap
    reasoning = f"reasoning {_literal(model, gap)}"
    if not format.in_reasoning:
        # As its own token where it has one, so that a stray "<" does not lead into reasoning.
        tokens = model.tokenize(opening.encode())
        start = f"<[{tokens[0]}]>" if len(tokens) == 1 else _literal(model, opening)
        reasoning = f"({start} {reasoning})?"
    return "\n".join([f"start: {reasoning} answer", _reasoning(model, closing), *rules])


def _reasoning(model: Model, closing: str) -> str:
    literal = _literal(model, closing)
    # Text would match a closing that is text too, so that match has to end at the first.
    name = "reasoning" if literal.startswith("<[") else "reasoning[lazy]"
    return f"{name}: /(?s:.*)/ {literal}"


def _call(model: Model, format: ReplyFormat, tool: Tool, index: int) -> str:
    family = format.family
    if family is GPT_OSS:
        before, after = f"{CHANNEL}commentary to=functions.{tool.name} json{MESSAGE}", ""
    else:
        name = json.dumps(tool.name, ensure_ascii=False)
        before, after = f'{{"name": {name}, "{family.arguments_key}": ', "}"
        if family.call[0]:
            before, after = f"{family.call[0]}\n{before}", f"{after}\n{family.call[1]}"
    return f"{_literal(model, before)} arguments_{index} {_literal(model, after)}"


def _arguments(tool: Tool) -> str:
    # A function takes no arguments but its own.
    closed = {"additionalProperties": False} if "properties" in tool.parameters else {}
    return _json(closed | tool.parameters, lenient=not tool.strict)


def _json(schema: Mapping[str, object], lenient: bool = False) -> str:
    options = _SPACING | _LENIENT if lenient else _SPACING
    return "%json " + json.dumps({**enforceable(schema, lenient), "x-guidance": options})


def _literal(model: Model, text: str) -> str:
    """`text`, in which a control token has to be named by its id."""
    items = []
    for part in filter(None, re.split(r"(<[^<>]+>)", text)):
        tokens = model.tokenize(part.encode())
        control = len(tokens) == 1 and not model.piece(tokens[0])
        items.append(f"<[{tokens[0]}]>" if control else json.dumps(part, ensure_ascii=False))
    return " ".join(items)
