"""Restating an ordinary JSON Schema so that llguidance takes it."""

import re
from collections.abc import Mapping
from typing import Any

_FORMATS = (
    "date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid"
)  # fmt: skip
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9]")
# The keywords whose values are schemas, lists of them, or names of them.
_NESTING = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_NAMING = ("properties", "patternProperties", "$defs", "definitions")


def unwrapped(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """The schema inside OpenAI's `response_format`. As a schema, that would allow any JSON."""
    match schema:
        case {"json_schema": dict(inner)} | {"schema": dict(inner)}:
            return unwrapped(inner)
    return schema


def enforceable(schema: Any, lenient: bool) -> Any:
    """What fits the result fits `schema`, but for a pattern that `lenient` lets go."""
    if isinstance(schema, list):
        return [enforceable(item, lenient) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for key, value in schema.items():
        if key in _NESTING:
            result[key] = enforceable(value, lenient)
        elif key in _NAMING and isinstance(value, dict):
            result[key] = {name: enforceable(item, lenient) for name, item in value.items()}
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
