"""JSON Schemas of many kinds."""

from .tokenizer import THINK

# Makes a target with random weights close what it has opened, and not reason.
CLOSING_BIAS = dict.fromkeys(b'"]},', 9.0) | {THINK: -100}


def _object(required=None, **properties):
    required = list(properties) if required is None else required
    closed = {"additionalProperties": False}
    return {"type": "object", "properties": properties, "required": required} | closed


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
SCHEMAS = [
    _object(name=STRING, age={"type": "integer", "minimum": 0, "maximum": 120}),
    _object(["id"], id=INTEGER, note=STRING, done={"type": "boolean"}),
    _object(colour={"enum": ["red", "grün", "青", None, 3]}),
    _object(
        kind={"const": 'a "quoted"\nline'}, ratio={"type": "number", "minimum": -1, "maximum": 1}
    ),
    _object(tags={"type": "array", "items": STRING, "minItems": 2, "maxItems": 4}),
    _object(code={"type": "string", "pattern": "^[A-Z]{3}-\\d{4}$"}),
    _object(day={"type": "string", "format": "date"}, id={"type": "string", "format": "uuid"}),
    _object(value={"anyOf": [INTEGER, STRING, {"type": "null"}]}),
    _object(inner=_object(deeper=_object(leaf={"type": ["boolean", "null"]}))),
    _object(home={"$ref": "#/$defs/place"}) | {"$defs": {"place": _object(city=STRING)}},
    _object(["n"], n=INTEGER, children={"type": "array", "items": {"$ref": "#"}, "maxItems": 2}),
    {"type": "array", "prefixItems": [INTEGER, STRING], "items": False, "minItems": 2},
    {"type": "object", "additionalProperties": {"type": "boolean"}, "maxProperties": 3},
    {"oneOf": [_object(cat={"const": True}), _object(dog={"const": True}, tricks=INTEGER)]},
    {"allOf": [{"type": "string", "minLength": 3}, {"maxLength": 6}]},
    {"type": "integer", "multipleOf": 7, "exclusiveMinimum": 10, "exclusiveMaximum": 100},
    {"type": "array", "items": _object(x=INTEGER, y=INTEGER), "minItems": 1, "maxItems": 3},
    _object(**{"a b": STRING, "ü/~": INTEGER, "<think>": {"const": "<|im_end|>"}}),
    {"type": "object"},
    {"type": "boolean"},
]
