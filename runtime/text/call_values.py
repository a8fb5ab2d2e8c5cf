"""Grammars for one value in a tool call, from its schema."""

import json
from itertools import takewhile
from typing import Any

from .lark import EMPTY, Lark, none_of, regex
from .messages import json_object
from .schemas import branch, definitions_of, inlined, json_types
from .tools import Tool

Schema = dict[str, Any]

# Where values are written as raw text, some templates write them as Python does.
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
# Each order of the required arguments takes rules. Any beyond these come in the schema's order.
_MOST_PERMUTED = 5
_STRING_LIMITS = ("minLength", "maxLength", "pattern")


class Values:
    """Those of one tool. `schema` is that of all its arguments."""

    def __init__(self, lark: Lark, tool: Tool) -> None:
        self._lark, self._lenient = lark, not tool.strict
        schema = inlined(tool.parameters)
        # A function takes no arguments but its own.
        closed: Schema = {"additionalProperties": False} if "properties" in schema else {}
        self.schema = closed | schema

    def json(self, schema: Schema) -> str:
        """With or without a blank after each comma and colon, since models differ in that."""
        return self._lark.json(definitions_of(self.schema) | schema, self._lenient, " ?")

    def json_arguments(self) -> str:
        """In any order. In the schema's alone, a model that skipped one could never come back."""
        lark, schema = self._lark, self.schema
        plain = {"type", "properties", "required", "additionalProperties", *definitions_of(schema)}
        remarks = {"title", "description", "$schema"}
        if schema.get("additionalProperties") is not False or schema.keys() - plain - remarks:
            return self.json(schema)
        members = {
            name: lark.rule(
                f'{lark.text(json.dumps(name, ensure_ascii=False))} ":" " "? {self.json(value)}'
            )
            for name, value in ((n, _as_schema(v)) for n, v in schema.get("properties", {}).items())
        }
        required = tuple(name for name in members if name in schema.get("required", ()))
        optional = " | ".join(rule for name, rule in members.items() if name not in required)
        comma, space = lark.rule(f'"," {lark.space()}'), lark.space()
        others = f"(({optional}) {comma})*" if optional else ""
        rules: dict[tuple[str, ...], str] = {}

        def rest(missing: tuple[str, ...]) -> str:
            if missing not in rules:
                ways = []
                for name in missing if len(missing) <= _MOST_PERMUTED else missing[:1]:
                    left = tuple(other for other in missing if other != name)
                    tail = f"({comma} ({optional}))*" if optional else ""
                    ways.append(f"{members[name]} {f'{comma} {rest(left)}' if left else tail}")
                rules[missing] = lark.rule(f"{others} ({' | '.join(ways)})")
            return rules[missing]

        inside = rest(required) if required else optional and f"({others} ({optional}))?"
        return f'"{{" {space} {inside} {space if inside else ""} "}}"'

    def quoted_string(self, schema: Schema, quote: str) -> str:
        """What stands between the quotes."""
        if texts := _listed(schema):
            escaped = (json.dumps(text, ensure_ascii=False)[1:-1] for text in texts)
            return self._any_of([e.replace("'", "\\'") if quote == "'" else e for e in escaped])
        plain = none_of([quote, "\\"])
        character = rf"{plain}|\\[{quote}\\/bfnrt]|\\u[0-9a-fA-F]{{4}}"
        return self._limited(schema, character) or f"{regex(f'({character})+')}?"

    def raw(self, schema: Schema) -> str | None:
        """A value that is written without quotes. None if it may be any text."""
        kinds = json_types(schema)
        texts = _listed(branch(schema, "string")) if "string" in kinds else []
        if not kinds or ("string" in kinds and not texts):
            return None
        ways = [self.json(branch(schema, k) | {"type": k}) for k in kinds if k != "string"]
        words = [word for word, value in _PYTHON_WORDS.items() if _fits(value, kinds)]
        if texts or words:
            ways.append(self._any_of(texts + words))
        return self._lark.rule(" | ".join(ways))

    def raw_until(self, schema: Schema, delimiter: str) -> str | None:
        """A raw string with limits, and its delimiter. None if it has no limits.

        The two are one lexeme, since alone the string would run on into `</parameter>`.
        """
        lark = self._lark
        if _listed(schema) or not (string := self._limited(schema, "(?s:.)")):
            return None
        characters = takewhile(lambda symbol: isinstance(symbol, str), lark.symbols(delimiter))
        if not (text := delimiter[: len(list(characters))]):
            return f"{string} {lark.text(delimiter)}"
        end = json.dumps(text, ensure_ascii=False)
        only_once = f" & ~(/(?s:.*)/ {end} /(?s:.+)/)" if text == delimiter else ""
        lexeme = lark.rule(f"({string} {end}){only_once}", lexeme=True)
        return f"{lexeme} {lark.text(delimiter[len(text) :])}"

    def _any_of(self, texts: list[str]) -> str:
        return self._lark.rule(" | ".join(self._lark.text(text) or EMPTY for text in texts))

    def _limited(self, schema: Schema, character: str) -> str | None:
        """A lexeme for a string that has a length or a pattern."""
        if json_types(schema) != ["string"] or schema.keys().isdisjoint(_STRING_LIMITS):
            return None
        least, most = int(schema.get("minLength", 0)), schema.get("maxLength")
        lexeme = regex(f"({character}){{{least},{'' if most is None else int(most)}}}")
        if pattern := str(schema.get("pattern", "")):
            before = "" if pattern.startswith("^") else "(?s:.*)"
            after = "" if pattern.endswith("$") else "(?s:.*)"
            inner = pattern.removeprefix("^").removesuffix("$")
            lexeme += " & " + regex(f"{before}({inner}){after}")
        return self._lark.rule(lexeme, lexeme=True)


def typed(arguments: dict[str, Any], tool: Tool) -> dict[str, Any]:
    """Raw arguments, which a parser may leave as strings, with the types of their schemas."""
    schemas, words = inlined(tool.parameters).get("properties", {}), _PYTHON_WORDS | {"null": None}
    read = dict(arguments)
    for name, value in arguments.items():
        if not (isinstance(value, str) and (kinds := json_types(schemas.get(name)))):
            continue
        if value in words and _fits(words[value], kinds):
            read[name] = words[value]
        elif "string" not in kinds and (wrapped := json_object(f'{{"value": {value}}}')):
            read[name] = wrapped["value"]
    return read


def _fits(value: bool | None, kinds: list[str]) -> bool:
    return ("null" if value is None else "boolean") in kinds


def _as_schema(value: object) -> Schema:
    return value if isinstance(value, dict) else {}


def _listed(schema: Schema) -> list[str]:
    """The strings that a value must be one of, if it says."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return [value for value in values if isinstance(value, str)] if isinstance(values, list) else []
