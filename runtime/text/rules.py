"""Compiling what a request's replies are held to."""

import json
from contextlib import suppress
from dataclasses import replace
from weakref import WeakKeyDictionary

from ...cython_ext.sampler import Sampler
from ...formats.errors import DFlashError, warn
from ..checks import native_errors
from ..options import Request
from ..target.model import LanguageModel
from .constraint import Constraint, compile_constraint
from .gbnf import refuse_left_recursion
from .grammars import calls_grammar, reply_grammar
from .guide import Rules
from .reply_format import ReplyFormat
from .schemas import inlined, outline
from .tools import Tool

# What a schema with values of the wrong types, or one nested very deeply, raises on the way.
_BAD_SCHEMA = (ValueError, TypeError, AttributeError, RecursionError)
# Finding the tool whose schema fails takes a compilation for each.
_MOST_TRIED = 64
# An agent sends the same tools in every turn, and twenty take tenths of a second to compile.
_latest: WeakKeyDictionary[LanguageModel, tuple[object, Constraint | None]] = WeakKeyDictionary()


def rules_for(
    target: LanguageModel, request: Request, format: ReplyFormat, subject: str | None
) -> Rules | None:
    """`subject` is the option that gives the whole answer its form. None if nothing binds it."""
    budget = request.reasoning_budget if format.thinking.opening is not None else None
    if subject == "grammar":
        refuse_left_recursion(request.grammar or "")
        with native_errors("grammar", "parsing it", "Give GBNF with a rule named root."):
            Sampler(target.weights, request, 0, [], 0)
        return None
    if subject:
        return Rules(whole=_whole_constraint(target, request, format, subject), budget=budget)
    if format.calls:
        return Rules(calls=_calls_constraint(target, request, format), budget=budget)
    return None if budget is None else Rules(budget=budget)


def _whole_constraint(
    target: LanguageModel, request: Request, format: ReplyFormat, subject: str
) -> Constraint:
    def compiled(whole: bool) -> tuple[Constraint, str]:
        with native_errors(subject, "reading it", "Correct it.", *_BAD_SCHEMA):
            lark, prefix = reply_grammar(request, format, whole)
        return compile_constraint(target, subject, lark), prefix

    constraint, prefix = compiled(whole=True)
    # Where a parser lets free text overlap the end of the prompt, the lexer cannot follow it.
    return constraint.after(prefix, format.markers) or compiled(whole=False)[0]


def _calls_constraint(
    target: LanguageModel, request: Request, format: ReplyFormat
) -> Constraint | None:
    """The model may never call a tool, so a schema that cannot be enforced is no error."""
    tools = format.tools.allowed
    key = request.cache_salt, format.calls, json.dumps([vars(tool) for tool in tools])
    if (latest := _latest.get(target)) and latest[0] == key:
        return latest[1]

    def compiled(*tools: Tool) -> Constraint | None:
        with suppress(DFlashError, *_BAD_SCHEMA):
            lark = calls_grammar(replace(format, tools=replace(format.tools, allowed=tools)))
            # A model that writes a good call keeps its own tokens.
            return compile_constraint(target, "tools", lark, any_tokens=True)
        return None

    if not (constraint := compiled(*tools)):
        # A tool whose schema fails keeps only its arguments' names and types.
        loose = (replace(tool, parameters=outline(inlined(tool.parameters))) for tool in tools)
        pairs = enumerate(zip(tools, loose, strict=True))
        constraint = compiled(*(a if i < _MOST_TRIED and compiled(a) else b for i, (a, b) in pairs))
    if not constraint:
        warn("tools: their calls cannot be held to their schemas")
    _latest[target] = key, constraint
    return constraint
