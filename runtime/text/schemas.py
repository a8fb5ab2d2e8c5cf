"""Restating an ordinary JSON Schema for llguidance, a template or a parser."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

_FORMATS = (
    "date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid"
)  # fmt: skip
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9]")
# The keywords whose values are schemas, lists of them, or names of them.
_NESTING = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_DEFINITIONS = ("$defs", "definitions")
_NAMING = ("properties", "patternProperties", *_DEFINITIONS)
# References to references can double a schema at each step.
_MOST_INLINED = 2000
_DEEPEST_INLINED = 32
_TYPE_NAMES = {
    str: "string", float: "number", int: "integer", bool: "boolean", dict: "object", list: "array",
    type(None): "null",
}  # fmt: skip


def unwrapped(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """The schema inside OpenAI's `response_format`. As a schema, that would allow any JSON."""
    match schema:
        case {"json_schema": dict(inner)} | {"schema": dict(inner)}:
            return unwrapped(inner)
    return schema


def enforceable(schema: Any, lenient: bool) -> Any:
    """What fits the result fits `schema`, but for a pattern that `lenient` lets go."""
    if not isinstance(schema, dict):
        return schema
    result = _with_parts(schema, lambda part: enforceable(part, lenient))
    # To a validator, a format that it does not know is only a remark.
    if schema.get("format") not in _FORMATS:
        result.pop("format", None)
    if lenient and _NOT_REGULAR.search(str(schema.get("pattern"))):
        del result["pattern"]
    match schema:
        case {"oneOf": _, "discriminator": {"propertyName": str(tag)}} if "required" not in schema:
            # Without their tag, the alternatives could overlap.
            result["required"] = [tag]
    return result


def definitions_of(schema: dict[str, Any]) -> dict[str, Any]:
    """The parts that its references point into."""
    return {key: schema[key] for key in _DEFINITIONS if key in schema}


def inlined(schema: dict[str, Any]) -> dict[str, Any]:
    """With each `$ref` replaced by what it points to, but for those that recurse or are many."""
    budget = _MOST_INLINED
    kept = False

    def visit(part: Any, inside: tuple[str, ...], depth: int = 0) -> Any:
        nonlocal budget, kept
        if not isinstance(part, dict):
            return part
        budget -= bool(inside)
        match part:
            case {"allOf": [dict(only)], **rest}:
                return visit(only | rest, inside, depth + 1)
            case {"$ref": str(reference), **rest}:
                target = _pointed_to(reference, schema)
                has_room = budget > 0 and depth < _DEEPEST_INLINED
                if target is not None and reference not in inside and has_room:
                    return visit(target | rest, (*inside, reference), depth + 1)
                kept = True
        return _with_parts(part, lambda inner: visit(inner, inside, depth + 1))

    definitions = definitions_of(schema)
    result: dict[str, Any] = visit({k: v for k, v in schema.items() if k not in definitions}, ())
    return result | definitions if kept else result


def spelled_out(schema: Any) -> Any:
    """With the type, items and description that some templates expect, and text for a default."""
    if not isinstance(schema, dict):
        return schema
    kinds = [kind for kind in json_types(schema) if kind != "null"] or ["string"]
    result = {"description": "", **_with_parts(schema, spelled_out), "type": kinds[0]}
    if kinds[0] == "array" and not isinstance(result.get("items"), dict):
        result["items"] = spelled_out(branch(result | {"type": None}, "array").get("items") or {})
    if not isinstance(default := schema.get("default", ""), str):
        result["default"] = json.dumps(default)
    return result


def outline(schema: Any) -> Any:
    """Only the names and types, which are all that a reply's parser needs and always takes."""
    options = [_outline_as(branch(schema, kind), kind) for kind in json_types(schema)]
    if len(options) < 2:
        return options[0] if options else {}
    # Some parsers look only at `type`, and without one they take a string or any value.
    kinds = [option["type"] for option in options if option["type"] not in ("string", "null")]
    return {"anyOf": options} | ({"type": kinds[0], "items": {}} if kinds else {})


def _outline_as(schema: dict[str, Any], kind: str) -> dict[str, Any]:
    result: dict[str, Any] = {"type": kind}
    if kind == "array":
        result["items"] = outline(schema.get("items"))
    if kind == "object" and isinstance(properties := schema.get("properties"), dict):
        result["properties"] = {name: outline(item) for name, item in properties.items()}
        if isinstance(required := schema.get("required"), list):
            result["required"] = [name for name in properties if name in required]
        if schema.get("additionalProperties"):
            result["additionalProperties"] = True
    return result


def json_types(schema: Any) -> list[str]:
    """The types that a value may have. Empty if the schema does not say."""
    match schema:
        case {"type": str(kind)}:
            kinds = [kind]
        case {"type": list(kinds)}:
            pass
        case {"const": value}:
            kinds = [_TYPE_NAMES.get(type(value), "")]
        case {"enum": list(values)}:
            kinds = [_TYPE_NAMES.get(type(value), "") for value in values]
        case {"anyOf": list(options)} | {"oneOf": list(options)}:
            each = [json_types(option) for option in options]
            kinds = [kind for types in each for kind in types] if all(each) else []
        case {"properties": _}:
            kinds = ["object"]
        case _:
            kinds = []
    return [kind for kind in _TYPE_NAMES.values() if kind in kinds]


def branch(schema: dict[str, Any], kind: str) -> dict[str, Any]:
    """What is sure of a value of that type: the one alternative that allows it, or else nothing."""
    match schema:
        case {"anyOf": list(options)} | {"oneOf": list(options)} if not schema.get("type"):
            fitting = [option for option in options if kind in json_types(option)]
            return branch(fitting[0], kind) if len(fitting) == 1 else {"type": kind}
    return schema


def _with_parts(schema: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """A copy with `change` applied to each schema directly inside it."""
    result = dict(schema)
    for key, value in schema.items():
        if key in _NESTING:
            result[key] = list(map(change, value)) if isinstance(value, list) else change(value)
        elif key in _NAMING and isinstance(value, dict):
            result[key] = {name: change(item) for name, item in value.items()}
    return result


def _pointed_to(reference: str, schema: Any) -> dict[str, Any] | None:
    if not reference.startswith("#/"):
        return None
    for key in reference[2:].split("/"):
        name = key.replace("~1", "/").replace("~0", "~")
        schema = schema.get(name) if isinstance(schema, dict) else None
    return schema if isinstance(schema, dict) else None
