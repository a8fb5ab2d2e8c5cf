"""The one fault of a GBNF grammar that libllama can miss, and then never return from."""

import re
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter

from ...formats.errors import DFlashError

_WORD = re.compile(
    r"""\#[^\r\n]* | "(?:\\.|[^"\\])*" | \[(?:\\.|[^\]\\])*\] | <[^>]*> | \{[^}]*\}
    | [a-zA-Z0-9-]+(?:\s*::=)? | [()|*+?.]""",
    re.S | re.X,
)
_TEXT = '"text"'


def refuse_left_recursion(grammar: str) -> None:
    """libllama's own check misses a rule that can be empty only by way of another rule."""
    rules = _rules(grammar)
    users = defaultdict(list)
    for name, alternatives in rules.items():
        for items in alternatives:
            for item in items:
                users[item].append((name, items))
    empty = {name for name, alternatives in rules.items() if [] in alternatives}
    waiting = list(empty)
    while waiting:
        for name, items in users[waiting.pop()]:
            if name not in empty and empty.issuperset(items):
                empty.add(name)
                waiting.append(name)
    begins_with = defaultdict(set)
    for name, alternatives in rules.items():
        for items in alternatives:
            for item in items:
                begins_with[name].add(item)
                if item not in empty:
                    break
    try:
        TopologicalSorter(begins_with).prepare()
    except CycleError as error:
        name = min(error.args[1], key=len).partition(" ")[0]
        cause = f"its rule {name} has left recursion: it can come back to itself without any text"
        raise DFlashError("grammar", cause, "Write it with * or +, after some text.") from None


def _rules(grammar: str) -> dict[str, list[list[str]]]:
    """Each rule's alternatives. A group and an optional item become rules of their own."""
    rules: dict[str, list[list[str]]] = {}
    name, inside = "", [[list[str]()]]

    def add(alternatives: list[list[str]]) -> None:
        rules[part := f"{name} {len(rules)}"] = alternatives
        inside[-1][-1].append(part)

    for word in _WORD.findall(grammar):
        items = inside[-1][-1]
        if word.endswith("::="):
            name = word.removesuffix("::=").strip()
            inside = [[[]]]
            rules[name] = inside[0]
        elif word == "|":
            inside[-1].append([])
        elif word == "(":
            inside.append([[]])
        elif word == ")" and len(inside) > 1:
            add(inside.pop())
        elif items and (word in "*?" or re.match(r"\{\s*0*\s*[,}]", word)):
            add([[items.pop()], []])
        elif word[0] not in "#{+)*?" and word != '""':
            items.append(_TEXT if word[0] in '"[<.' else word)
    return rules
