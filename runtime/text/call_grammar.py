"""A grammar of tool calls in a model's own syntax, from the tree of the chat layer's parser.

The parser takes any value of about the right type. Here each value is narrowed to its schema.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from .call_values import Values
from .lark import EMPTY, Lark, regex
from .reply_format import ReplyFormat
from .schemas import branch, json_types
from .syntax import CONTENT, REASONING, TOOL_NAME, Node

# The chat layer's tags for one named value, for its name, and for values inside a value.
_MEMBERS = ("tool-arg", "gemma4-dict-kv")
_KEYS = ("tool-arg-name", "gemma4-dict-key-name")
_LISTS = ("tool-arg-array", "gemma4-array")
_OBJECTS = ("tool-arg-object", "tool-arg-item", "gemma4-dict")
# Its tags for a string that is written as it is, up to a delimiter.
_RAW_STRINGS = ("tool-arg-string-value", "gemma4-string-content")
# Its rules for values are named by a syntax and a type, as in `python-string`.
_SYNTAXES = ("gemma4-", "python-", "json-")
_TYPES = {
    "string": ["string"],
    "number": ["number", "integer"],
    "bool": ["boolean"],
    "null": ["null"],
    "none": ["null"],
    "array": ["array"],
    "dict": ["object"],
}


@dataclass(frozen=True)
class _Place:
    """Where in a call a node stands."""

    tool: str | None = None
    # That of the value being written, as JSON, once the arguments have begun.
    schema: str | None = None
    # Only these members may stand here.
    keys: tuple[str, ...] | None = None
    # The part that has been written already, of a list of members.
    written: tuple[str, ...] = ()

    @property
    def value(self) -> dict[str, Any]:
        """`schema` as data."""
        return json.loads(self.schema or "{}") or {}

    def inside(self, schema: object) -> "_Place":
        """The place of a part of the value."""
        return _Place(self.tool, json.dumps(schema if isinstance(schema, dict) else {}))


class CallGrammar:
    """An expression is None where nothing can match.

    JSON arguments come in the schema's order, unless `any_order`.
    """

    def __init__(self, lark: Lark, format: ReplyFormat, any_order: bool = False) -> None:
        assert format.calls
        self._lark, self._format, self._any_order = lark, format, any_order
        self._parser, self._nodes = format.calls.required, format.calls.required.nodes
        self._tools = {tool.name: Values(lark, tool) for tool in format.tools.allowed}
        self._rules: dict[tuple[int, _Place], str | None] = {}

    def one_of(self, alternatives: Sequence[Sequence[int]]) -> str:
        """Each alternative is a row of nodes."""
        return self._choice([self._sequence(row, _Place()) for row in alternatives]) or EMPTY

    def _expression(self, index: int, place: _Place) -> str | None:
        node = self._nodes[index]
        if place.tool is None and len(names := self._parser.tool_names(index)) == 1:
            if names[0] not in self._tools:
                return None
            place = _Place(names[0])
        match node.kind:
            case "text" if node.text in self._format.markers.endings:
                # llguidance allows a token that ends the text only where the grammar ends.
                return ""
            case "text":
                return self._lark.text(node.text)
            case "space":
                return self._lark.space()
            case "chars":
                return _repeated(regex(node.text), node.least, node.most)
            case "string" if place.tool:
                return self._values(place).quoted_string(place.value, node.text)
            case "string":
                return regex(r"[\w-]+")
            case "until":
                return self._lark.until(self._delimiters(index))
            case "choice":
                plain = [child for child in node.children if not self._only_talks(child)]
                return self._choice([self._expression(c, place) for c in plain or node.children])
            case "repeat":
                return self._repeat(node, place)
            case "tag":
                return self._tagged(index, place)
            case "rule" | "trigger":
                return self._rule(index, place)
            case "peek":
                return ""
            case "gbnf" if not node.text:
                return ""
            case "gbnf" if (named := self._parser.rules.get(node.text)) is not None:
                # The parser tries other readings of what this rule matches.
                return self._rule(named, place)
        return self._sequence(node.children, place)

    def _sequence(self, children: Sequence[int], place: _Place) -> str | None:
        if len(children) == 2 and self._lists_members(children[0], children[1], place):
            required = self._required(children[1], place)
            first = replace(place, keys=required[:1] or None)
            whole = _joined(
                self._expression(children[0], first),
                self._expression(children[1], replace(place, written=required[:1])),
            )
            return whole if required else whole and f"({whole})?"
        parts = [self._expression(child, place) for child in children]
        for at, (value, end) in enumerate(pairwise(children)):
            if self._nodes[value].is_tag(*_RAW_STRINGS) and (
                both := self._ended(value, end, place)
            ):
                parts[at : at + 2] = both, ""
            elif self._nodes[end].kind == "space" and self._parser.forbids_blanks_after(value):
                parts[at + 1] = ""
        return _joined(*parts)

    def _choice(self, alternatives: list[str | None]) -> str | None:
        possible = list(dict.fromkeys(text for text in alternatives if text is not None))
        if len(possible) < 2:
            return possible[0] if possible else None
        return self._lark.rule(" | ".join(text or EMPTY for text in possible))

    def _repeat(self, node: Node, place: _Place) -> str | None:
        (child,) = node.children
        head: str | None = ""
        most = node.most
        if most < 0 and self._parser.tool_names(child):
            # Some parsers take several calls though they were asked for one.
            most = most if self._format.tools.parallel else node.least
        elif most < 0 and place.tool and (keys := self._keys(child)):
            # `(a | b | c)*` with `b` required becomes `b (a | c){0,2}`.
            required = self._required(child, place)
            missing = [key for key in required if key not in place.written]
            head = _joined(*(self._expression(child, replace(place, keys=(k,))) for k in missing))
            others = tuple(key for key in keys if key not in required)
            place, most = replace(place, keys=others), len(others)
        if (item := self._expression(child, place)) is None:
            return None if node.least else head
        return _joined(head, item and _repeated(f"({item})", node.least, most))

    def _tagged(self, index: int, place: _Place) -> str | None:
        node = self._nodes[index]
        if node.text == CONTENT:
            return ""
        if node.text == REASONING:
            return self._lark.until(self._format.reasoning_ends)
        if node.text == TOOL_NAME and not self._parser.tool_names(index):
            return None
        if node.text in ("tool-args", *_MEMBERS):
            place = self._in_arguments(place)
        if node.text in _MEMBERS:
            key = self._key(index)
            if place.keys is not None and key not in place.keys:
                return None
            place = place.inside(branch(place.value, "object").get("properties", {}).get(key))
        elif node.text in _LISTS:
            place = place.inside(branch(place.value, "array").get("items"))
        elif node.text in _RAW_STRINGS and (value := self._values(place).raw(place.value)):
            return value
        elif node.text == "tool-arg-value" and self._nodes[node.children[0]].kind == "until":
            return self._values(place).json(place.value)
        elif node.text in _KEYS:
            place = place.inside(None)
        return self._sequence(node.children, place)

    def _in_arguments(self, place: _Place) -> _Place:
        if place.tool and place.schema is None:
            return replace(place, schema=json.dumps(self._values(place).schema))
        return place

    def _rule(self, index: int, place: _Place) -> str | None:
        if (index, place) in self._rules:
            return self._rules[index, place]
        name = self._rules[index, place] = self._lark.new_name()
        if (body := self._rule_body(self._nodes[index], place)) is None:
            self._rules[index, place] = None
            return None
        return self._lark.define(name, body)

    def _rule_body(self, node: Node, place: _Place) -> str | None:
        schema, child = place.value, node.children[0]
        if place.tool and schema and node.text.startswith(_SYNTAXES):
            suffix, allowed = node.text.rpartition("-")[2], json_types(schema)
            values = self._values(place)
            if node.text == "json-value":
                is_all = self._any_order and schema == values.schema
                return values.json_arguments() if is_all else values.json(schema)
            kinds = [kind for kind in _TYPES.get(suffix, ()) if not allowed or kind in allowed]
            if suffix in _TYPES and not kinds:
                return None
            if suffix == "number" and allowed:
                return values.json(branch(schema, kinds[0]) | {"type": kinds[0]})
            if suffix == "string":
                place = place.inside(branch(schema, "string"))
            elif suffix == "array" and not self._nodes[child].is_tag(*_LISTS):
                place = place.inside(branch(schema, "array").get("items"))
            elif suffix == "dict" and node.text.startswith("python-") and allowed:
                return values.json(branch(schema, "object") | {"type": "object"})
            elif suffix == "dict":
                place = place.inside(None)
        elif node.text.startswith(_SYNTAXES):
            place = place.inside(None)
        return self._expression(child, place)

    def _values(self, place: _Place) -> Values:
        assert place.tool
        return self._tools[place.tool]

    def _ended(self, value: int, end: int, place: _Place) -> str | None:
        """A raw string and the node that closes it, if they have to be written as one."""
        delimiters = self._delimiters(value)
        if len(delimiters) > 1 or delimiters != self._parser.texts(end):
            return None
        return self._values(place).raw_until(place.value, delimiters[0])

    def _delimiters(self, index: int) -> list[str]:
        """Those of the first `until` at or under a node."""
        scans = (
            self._nodes[i] for i in self._parser.below(index) if self._nodes[i].kind == "until"
        )
        return [text for child in next(scans).children for text in self._parser.texts(child)]

    def _only_talks(self, index: int) -> bool:
        """Whether all that a node puts before any calls is content, which is left out here."""
        below = [self._nodes[i] for i in self._parser.below(index, stop_at=("tool-args",))]
        return any(n.is_tag(CONTENT) for n in below) and not any(n.is_tag(REASONING) for n in below)

    def _lists_members(self, first: int, rest: int, place: _Place) -> bool:
        """Whether two nodes are `member ("," member)*`, as in `f(a=1, b=2)`."""
        repeats = self._nodes[rest].kind == "repeat" and self._nodes[first].kind == "choice"
        return bool(repeats and place.schema and self._keys(first) == self._keys(rest) != [])

    def _required(self, index: int, place: _Place) -> tuple[str, ...]:
        required = branch(self._in_arguments(place).value, "object").get("required")
        if place.keys is not None or not isinstance(required, list):
            return ()
        return tuple(key for key in self._keys(index) if key in required)

    def _keys(self, index: int) -> list[str]:
        """The names of the members that a node can match."""
        found = self._parser.below(index, stop_at=(*_MEMBERS, *_LISTS, *_OBJECTS))
        members = [i for i in found if self._nodes[i].is_tag(*_MEMBERS)]
        return [key for key in map(self._key, members) if key]

    def _key(self, member: int) -> str:
        """Empty where a member may have any name."""
        names = (i for i in self._parser.below(member) if self._nodes[i].is_tag(*_KEYS))
        return next((self._parser.texts(i)[0] for i in names), "")


def _joined(*parts: str | None) -> str | None:
    return None if None in parts else " ".join(filter(None, parts))


def _repeated(item: str, least: int, most: int) -> str:
    if not most:
        return ""
    return item if least == most == 1 else f"{item}{{{least},{'' if most < 0 else most}}}"
