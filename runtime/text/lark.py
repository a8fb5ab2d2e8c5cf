"""Writing a grammar in llguidance's Lark.

Its lexer takes the longest match and never backs up. So fixed text is written a character at a
time, and a longer lexeme is used only where what follows cannot continue it.
"""

import json
from collections.abc import Iterable, Mapping

from llguidance import regex_to_lark

from .markers import Markers
from .schemas import enforceable

EMPTY = '""'
# The time to write a search grows with the cube of this, and a template chooses the delimiters.
_LONGEST_DELIMITER = 128
# A tool's schema was written to describe, so what cannot be enforced in it is passed over.
_LENIENT = {"lenient": True, "coerce_one_of": True}


class Lark:
    """Its methods return expressions, and collect the rules that those use.

    `indent` is the most blanks that may start a line.
    """

    def __init__(self, markers: Markers, indent: int = 0) -> None:
        self._markers, self._indent = markers, indent
        self._rules: list[str] = []
        self._names: dict[object, str] = {}
        self._count = 0

    def grammar(self, start: str) -> str:
        """The whole text."""
        return "\n".join([f"start: {start}", *self._rules])

    def new_name(self) -> str:
        """For a rule that may use itself."""
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, expression: str) -> str:
        """Add a rule. With a name in capitals, it is one lexeme."""
        self._rules.append(f"{name}: {expression or EMPTY}")
        return name

    def rule(self, expression: str, lexeme: bool = False) -> str:
        """A name for `expression`, the same each time."""
        if expression not in self._names:
            name = self.new_name().upper() if lexeme else self.new_name()
            self._names[expression] = self.define(name, expression)
        return self._names[expression]

    def symbols(self, text: str) -> list[str | int]:
        """Its characters, and a token for each marker."""
        parts = self._markers.pattern.split(text)
        each = ([self._markers.ids[p]] if i % 2 else list(p) for i, p in enumerate(parts))
        return [symbol for symbols in each for symbol in symbols]

    def text(self, text: str) -> str:
        """Just that."""
        return " ".join(map(_symbol, self.symbols(text)))

    def space(self) -> str:
        """A few blanks, so that a model cannot fill its answer with them."""
        indent = rf"/[ \t]/{{0,{self._indent}}}" if self._indent else ""
        return self.rule(rf'(" " | "\n" "\n"? {indent})?')

    def json(self, schema: Mapping[str, object], lenient: bool, separator: str = " ") -> str:
        """On one line. `separator` is a regex for what follows a comma or a colon."""
        options = {
            "item_separator": f",{separator}",
            "key_separator": f":{separator}",
            "whitespace_flexible": False,
            # Else a model that escapes a letter would be led on to a control character.
            "json_allow_general_unicode_escapes": True,
            **(_LENIENT if lenient else {}),
        }
        return self.rule(
            "%json " + json.dumps({**enforceable(schema, lenient), "x-guidance": options})
        )

    def until(self, delimiters: Iterable[str]) -> str:
        """Any text without one of them. Each state of the search is a left-recursive rule."""
        words = tuple(sorted({tuple(self.symbols(text)) for text in delimiters}, key=str))
        if any(len(word) > _LONGEST_DELIMITER for word in words):
            raise ValueError(f"a delimiter has over {_LONGEST_DELIMITER} characters")
        if words in self._names:
            return self._names[words]
        starts = {word[:length] for word in words for length in range(len(word))} | {()}
        states = {state: self.new_name() for state in sorted(starts, key=str)}
        ways: dict[str, list[str]] = {name: [] for name in states.values()}
        for state, name in states.items():
            leaving = []
            for symbol in sorted({symbol for word in words for symbol in word}, key=str):
                tails = [(*state, symbol)[cut:] for cut in range(len(state) + 2)]
                following = next(tail for tail in tails if tail in states or tail in words)
                if following:
                    leaving.append(symbol)
                if following and not any(tail in words for tail in tails):
                    ways[states[following]].append(f"{name} {_symbol(symbol)}")
            other = none_of(symbol for symbol in leaving if isinstance(symbol, str))
            ways[states[()]].append(f"{name} /{other}{'' if state else '+'}/")
        ways[states[()]].append(EMPTY)
        for name, alternatives in ways.items():
            # A state that lies past the end of a shorter delimiter is never reached.
            self.define(name, " | ".join(alternatives or [f'{name} "-"']))
        self._names[words] = self.rule(" | ".join(states.values()))
        return self._names[words]


def regex(pattern: str) -> str:
    """One lexeme, in which `\\d` and `\\w` are ASCII."""
    return f"/{regex_to_lark(pattern, 'dw')}/"


def none_of(characters: Iterable[str]) -> str:
    """A regex for any other character."""
    listed = "".join(f"\\x{{{ord(character):x}}}" for character in characters)
    return f"[^{listed}]" if listed else "(?s:.)"


def _symbol(symbol: str | int) -> str:
    return f"<[{symbol}]>" if isinstance(symbol, int) else json.dumps(symbol, ensure_ascii=False)
