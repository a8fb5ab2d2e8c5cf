"""What to expect of the reply to one prompt: its parsers, its markers and where its calls begin."""

import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

from ...formats.errors import DFlashError
from . import convention
from .chat_template import ChatTemplate, Json
from .markers import NO_MARKERS, Markers
from .schemas import inlined, json_types, outline, spelled_out
from .syntax import CONTENT, REASONING, Parser
from .thinking import Thinking, thinking_of
from .tools import ToolUse
from .traits import QUESTION, calling, traits_of


@dataclass(frozen=True)
class Calls:
    """The calls of some tools in one syntax."""

    # For a reply that may make calls, and for one that must.
    parser: Parser
    required: Parser

    @property
    def by_convention(self) -> bool:
        """Whether the syntax is ours, so that the parsers know nothing of the model's reasoning."""
        return self.parser.template is convention.TEMPLATE

    @cached_property
    def alternatives(self) -> list[list[int]]:
        """The rows of nodes in `required` that go from the start of the calls to their end."""
        tree = self.required
        if triggers := [[i] for i in tree.below(tree.root) if tree.nodes[i].kind == "trigger"]:
            return triggers
        row = [tree.root]
        while any(tree.nodes[i].is_tag(REASONING, CONTENT) for i in tree.below(row[0])):
            row = tree.nodes[row[0]].children + row[1:]
            row = row[next(n for n, i in enumerate(row) if tree.tool_names(i)) :]
        return [row]

    @cached_property
    def has_raw_strings(self) -> bool:
        """Whether a string has no quotes, so that only its schema tells `null` from "null"."""
        return any(node.is_tag("tool-arg-string-value") for node in self.parser.nodes)

    @cached_property
    def trigger(self) -> re.Pattern[str]:
        """Finds where they may begin: at its first group that matched, or else at its start."""
        tree = self.required
        given = self.parser.described["triggers"]
        patterns = [re.escape(text.rstrip()) if is_word else text for is_word, text in given]
        for first, *_ in [] if given else self.alternatives:
            node = tree.nodes[first]
            has_start = node.kind == "trigger" and len(node.children) > 1
            starts = tree.texts(node.children[1]) if has_start else _beginnings(tree, first)
            patterns += map(re.escape, filter(None, starts))
        return re.compile("|".join(dict.fromkeys(patterns)) or "(?!)")


@dataclass(frozen=True)
class ReplyFormat:
    """The default is plain text."""

    # For a reply without calls.
    parser: Parser | None = None
    thinking: Thinking = field(default_factory=Thinking)
    tools: ToolUse = field(default_factory=ToolUse)
    calls: Calls | None = None
    # Those that a parser looks for.
    markers: Markers = NO_MARKERS
    # Text that ends the turn, for a model that has no token for that.
    stops: tuple[str, ...] = ()
    # The start of the reply that is in the prompt already.
    prefill: str = ""
    # The answer is held to a schema or a regex, so a marker inside it is only text.
    constrained: bool = False

    def may_begin_call(self, before: str, start: str) -> bool:
        """Whether calls that begin with `start` may follow the content `before`, or are quoted."""
        if self.markers.pattern.search(start):
            return True
        if start.lstrip().startswith("{"):
            return not before.strip()
        # Qwen3-Coder leaves out its marker at times, but then it starts a line.
        is_bare = self.calls and any(map(self.calls.trigger.match, self.markers.ids))
        if is_bare and before.strip():
            last = before.rstrip()[-1]
            after_spelled_marker = self.markers.unmasked(last) != last
            return before.endswith("\n") and not after_spelled_marker
        return True

    @property
    def reasoning_ends(self) -> list[str]:
        """All at once, since a grammar's lexer cannot follow two searches of one text."""
        theirs = self.calls.required.delimiters_of(REASONING) if self.calls else []
        return [*self.thinking.ends, *theirs]


def reply_format(
    template: ChatTemplate, request: Json, rendered: Json, tools: ToolUse, markers: Markers
) -> ReplyFormat:
    """For the reply to `request`, which `template` has `rendered`."""
    # A parser depends on the conversation only through the end of its prompt. With a short one in
    # its place, it is quick to derive and serves the next request too.
    question, call, result = calling()
    stand_ins = [question], [question, call, result], [question, call | {"content": "So."}, result]
    shorter = (request | {"messages": turns, "tools": []} for turns in stand_ins)
    wanted = rendered["generation_prompt"]
    short = next(
        (r for r in shorter if _generation_prompt(template, json.dumps(r)) == wanted), request
    )
    # No reply shows these tokens, and with them the chat layer misreads Mistral Small's template.
    bare = replace(template, bos="", eos="")
    parser = _parser(bare, json.dumps(short))
    thinking, calls = _thinking(parser), None
    if tools.allowed:
        if (traits := traits_of(template)).has_own_calls:
            calls = _calls_of(tools, bare, short, traits.writes_python_words)
        else:
            # A model that was never taught tools tends to repeat its call.
            tools = replace(tools, parallel=tools.parallel and traits.lists_tools)
            calls = _calls_of(tools, convention.TEMPLATE, {"messages": [QUESTION]})
    texts = parser.literals + ([*calls.parser.literals, *calls.required.literals] if calls else [])
    # The turn's header is in the prompt. A model that writes it again adds no text with that.
    header = parser.prefix.partition(parser.described["thinking_start"] or "\0")[0]
    texts = [text for text in texts if text.strip() not in header]
    texts += [thinking.opening or "", thinking.closing, thinking.lead]
    stops = tuple(rendered["stops"])
    return ReplyFormat(parser, thinking, tools, calls, markers.within(texts), stops)


def _calls_of(tools: ToolUse, template: ChatTemplate, request: Json, words: bool = False) -> Calls:
    outlines = [outline(inlined(tool.parameters)) for tool in tools.allowed]
    for schema in outlines if words else ():
        for name, value in schema.get("properties", {}).items():
            if {"boolean", "null"} & set(json_types(value)):
                # The parser takes `True` and `None` only as strings.
                options = [*value.get("anyOf", [value]), {"type": "string"}]
                schema["properties"][name] = value | {"anyOf": options}

    def derive(restated: Callable[[Json], Json]) -> Calls:
        declared = [t.declared(restated(s)) for t, s in zip(tools.allowed, outlines, strict=True)]
        offer = {"tools": declared, "parallel": tools.parallel}
        return _calls(template, json.dumps(request | offer))

    try:
        return derive(dict)
    except DFlashError:
        # The chat layer renders the tools again, and some templates fail on a value with no type.
        return derive(spelled_out)


@functools.lru_cache(maxsize=32)
def _generation_prompt(template: ChatTemplate, request: str) -> str | None:
    try:
        return str(template.render(json.loads(request))["generation_prompt"])
    except DFlashError:
        return None


@functools.lru_cache(maxsize=32)
def _parser(template: ChatTemplate, request: str) -> Parser:
    return Parser(template, json.loads(request))


_thinking = functools.lru_cache(maxsize=32)(thinking_of)


@functools.lru_cache(maxsize=16)
def _calls(template: ChatTemplate, request: str) -> Calls:
    choices = ({"choice": choice} for choice in ("auto", "required"))
    return Calls(*(Parser(template, json.loads(request) | choice) for choice in choices))


def _beginnings(tree: Parser, index: int) -> list[str]:
    """The first literal of each way to match a node. An empty one if it can match nothing."""
    node = tree.nodes[index]
    if node.kind == "text":
        return [node.text]
    if node.kind == "choice":
        return [text for child in node.children for text in _beginnings(tree, child)]
    found = [""]
    for child in [] if node.kind == "peek" else node.children:
        if "" in found:
            found = [text for text in found if text] + _beginnings(tree, child)
    return found if node.least else [*found, ""]
