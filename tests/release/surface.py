"""The public surface as a flat set of facts.

Run under a release, with `tests` in PYTHONPATH, this prints the facts that are not yet pinned.
"""

import dataclasses
import inspect
import json
from pathlib import Path

from click.testing import CliRunner

import dflash_gguf as dg
from dflash_gguf.cli.main import COMMANDS, main
from release.http_surface import http_surface

FILES = Path(__file__).with_name("files")
TARGET, DRAFT = str(FILES / "target.gguf"), str(FILES / "plain-llama.cpp.gguf")
_PAIR = ["--target", TARGET, "--draft", DRAFT, "--threads", "1", "--max-tokens", "4", "--raw", "Hi"]
_JSON_COMMANDS = {
    "inspect": [DRAFT],
    "validate": [DRAFT, "--target", TARGET, "--probe", "--threads", "1"],
    "run": [*_PAIR, "--logprobs", "1"],
    "bench": _PAIR,
}


def surface():
    return {*_library(), *_commands(), *_json_keys(), *_rules(), *http_surface(_paths)}


def pinned():
    files = Path(__file__).parent.glob("surface*.txt")
    return {fact for file in files for fact in file.read_text().splitlines()}


def _library():
    for name in dg.__all__:
        value = getattr(dg, name)
        yield f"name {name}"
        if dataclasses.is_dataclass(value):
            fields = [field.name for field in dataclasses.fields(value)]
            yield from (f"attribute {name}.{field}" for field in fields if field[0] != "_")
        elif not (inspect.isclass(value) and issubclass(value, Warning)):
            yield from _arguments(name, value)
        for member, attribute in inspect.getmembers(value):
            if member[0] != "_" and isinstance(attribute, property):
                yield f"attribute {name}.{member}"
            elif member[0] != "_" and inspect.isfunction(attribute):
                yield from _arguments(f"{name}.{member}", attribute)


def _arguments(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        how = "by name" if parameter.kind == parameter.KEYWORD_ONLY else f"at {place}"
        yield f"argument {name}: {parameter.name} {how}"
        if parameter.default is not parameter.empty:
            yield f"argument {name}: {parameter.name} {how} = {parameter.default!r}"


def _commands():
    for name in COMMANDS:
        for parameter in main.get_command(None, name).params:
            for flag in (*parameter.opts, *parameter.secondary_opts):
                yield f"flag {name} {flag}"
                choices = getattr(parameter.type, "choices", ())
                yield from (f"flag {name} {flag} {choice}" for choice in choices)


def _json_keys():
    for name, arguments in _JSON_COMMANDS.items():
        printed = CliRunner().invoke(main, [name, "--json", *arguments], catch_exceptions=False)
        yield from _paths(json.loads(printed.stdout), f"json {name} ")


def _paths(value, path):
    if isinstance(value, list):
        for item in value:
            yield from _paths(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            # The keys of a text completion's alternatives are tokens.
            if not path.endswith(".logprobs") or key != "top_logprobs":
                yield from _paths(item, f"{path}.{key}")


def _rules():
    manual = CliRunner().invoke(main, ["validate", "--explain", "F,C,P,E,S,L"]).stdout
    titles = [line.split() for line in manual.splitlines() if line[1:4].isdigit()]
    return (f"rule {code} {name}" for code, name, _ in titles)


if __name__ == "__main__":
    print(*sorted(surface() - pinned()), sep="\n")
