"""The ways in which models write tool calls. A reader raises ValueError for anything else."""

import ast
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from .tools import Tool

# A name and its arguments.
Call = tuple[str, dict[str, Any]]
Reader = Callable[[str, Mapping[str, Tool]], list[Call]]

GEMMA_QUOTE = '<|"|>'
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_PYTHON_STRING = re.compile(r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')""", re.S)
_XML_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.S)
_XML_PARAMETER = re.compile(
    r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))", re.S
)


def checked_call(name: object, arguments: object) -> Call:
    """Arguments may come as the text of a JSON object."""
    if isinstance(arguments, str):
        arguments = json.loads(arguments or "{}", strict=False)
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("not a call")
    json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
    return name, arguments


def read_json(text: str, tools: Mapping[str, Tool]) -> list[Call]:
    """`{"name": "f", "arguments": {"a": 1}}`, once or more. Llama 3 says `parameters`."""
    calls = []
    while text := text.lstrip(" \t\r\n;"):
        call, end = json.JSONDecoder(strict=False).raw_decode(text)
        if not isinstance(call, dict):
            raise ValueError("not a call")
        arguments = call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))
        calls.append(checked_call(call.get("name"), arguments))
        text = text[end:]
    return calls


def write_json(name: str, arguments: object) -> str:
    """What `read_json` reads."""
    return json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)


def read_xml(text: str, tools: Mapping[str, Tool]) -> list[Call]:
    """`<function=f><parameter=a>1</parameter></function>`. Only the schema tells 1 from "1"."""
    function = _XML_FUNCTION.fullmatch(text)
    if not function or _XML_PARAMETER.sub("", function[2]).strip():
        raise ValueError("not a call")
    name = function[1]
    root = tools[name].parameters if name in tools else {}
    arguments = {
        key: _typed(value, _types(root.get("properties", {}).get(key), root))
        for key, value in _XML_PARAMETER.findall(function[2])
    }
    return [checked_call(name, arguments)]


def _typed(text: str, types: set[type]) -> object:
    try:
        value = json.loads(_PYTHON_WORDS.get(text.strip(), text), strict=False)
    except ValueError:
        return text
    return text if isinstance(value, str) or (str in types and type(value) not in types) else value


def _types(schema: object, root: Mapping[str, Any]) -> set[type]:
    """The Python types that a schema names."""
    if not isinstance(schema, dict):
        return set()
    known: dict[str, set[type]] = {
        "string": {str},
        "integer": {int},
        "number": {int, float},
        "boolean": {bool},
        "null": {type(None)},
        "array": {list},
        "object": {dict},
    }

    def listed(key: str) -> list[object]:
        value = schema.get(key, [])
        return value if isinstance(value, list) else [value]

    named = (known.get(str(name), ()) for name in listed("type"))
    # Only one reference deep, since they can form a ring.
    where, _, name = str(schema.get("$ref")).removeprefix("#/").partition("/")
    definitions = root.get(where)
    referred = _types(definitions.get(name), {}) if isinstance(definitions, dict) else set()
    nested = (_types(x, root) for key in ("anyOf", "oneOf", "allOf") for x in listed(key))
    return set(map(type, listed("enum") + listed("const"))).union(referred, *named, *nested)


def read_gemma(text: str, tools: Mapping[str, Tool]) -> list[Call]:
    """`call:f{a:1,b:<|"|>text<|"|>}`."""
    call = re.fullmatch(r"\s*call:([^{]+)(\{.*\})\s*", text, re.S)
    if not call:
        raise ValueError("not a call")
    parts = call[2].split(GEMMA_QUOTE)
    parts[1::2] = map(json.dumps, parts[1::2])
    parts[::2] = [
        re.sub(r"(?<=[{,])\s*([^{}\[\],:\s][^{}\[\],:]*):", r'"\1":', _json_words(code))
        for code in parts[::2]
    ]
    return [checked_call(call[1].strip(), "".join(parts))]


def read_python(text: str, tools: Mapping[str, Tool]) -> list[Call]:
    """`[f(a=1, b='text')]`. Python's own parser would refuse names such as `get-page` or `from`."""
    parts = _PYTHON_STRING.split(text.strip())
    parts[1::2] = map(_python_string, parts[1::2])
    for index in range(0, len(parts), 2):
        code = re.sub(r"([\w-]+)\s*=", r'"\1":', _json_words(parts[index]))
        parts[index] = re.sub(r"([\w.:/-]+)\(", r'["\1", {', code).replace(")", "}]")
    calls = json.loads("".join(parts))
    if not (isinstance(calls, list) and all(isinstance(c, list) and len(c) == 2 for c in calls)):
        raise ValueError("not a list of calls")
    return [checked_call(*call) for call in calls]


def write_python(name: str, arguments: object) -> str:
    """What `read_python` reads."""
    pairs = arguments.items() if isinstance(arguments, dict) else ()
    listed = ", ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in pairs)
    return f"[{name}({listed})]"


def _python_string(literal: str) -> str:
    # An escape that Python does not know keeps its backslash, without a warning.
    known = re.sub(r"\\(.)", _escape, literal, flags=re.S).replace("\n", r"\n").replace("\r", r"\r")
    try:
        return json.dumps(ast.literal_eval(known))
    except SyntaxError as error:
        raise ValueError(error) from None


def _escape(match: re.Match[str]) -> str:
    return match[0] if match[1] in "\\'\"abfnrtuUvx" else "\\" + match[0]


def _json_words(code: str) -> str:
    return re.sub(r"\b(True|False|None)\b(?!\s*[:=(])", lambda word: _PYTHON_WORDS[word[0]], code)
