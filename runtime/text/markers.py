"""Markers are the special and added tokens. Text that spells the name of one is only text."""

import codecs
import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

from ...cython_ext.model import Model
from ..target.model import LanguageModel

# The text on either side of this is tokenized apart. No client can guess it, and no template
# escapes it.
BREAK = f"_{secrets.token_hex(8)}_"
# Vocabularies also add words and runs of blanks, which are ordinary text.
_MARKUP = re.compile(r"[^\w\s].+[^\w\s]", re.S)
# Unicode keeps these for a program's own use. Each stands for one last character of names, and
# real parsers look for names with two or three.
_STAND_INS = "".join(map(chr, range(0xFDD0, 0xFDF0)))


class Markers:
    """Some or all of a target's markers. `ids` has them by name, and `endings` end an answer."""

    def __init__(self, ids: Mapping[str, int], endings: Collection[str] = ()) -> None:
        self.ids, self.endings = ids, endings
        self.names = {token: name for name, token in ids.items()}
        listed = "|".join(map(re.escape, sorted(ids, key=len, reverse=True))) or "(?!)"
        self.pattern = re.compile(f"({listed})")
        # Each `<` may begin a name, since a template can join or delete what follows it. A letter
        # counts only where the whole name follows, or no role would be left as it is.
        signs = re.escape("".join({name[0] for name in ids if not name[0].isalnum()}))
        words = [f"(?={re.escape(name)})." for name in ids if name[0].isalnum()]
        self._starts = re.compile("|".join([f"[{signs}]", *words] if signs else words) or "(?!)")
        lasts = sorted({name[-1] for name in ids})
        self._stand_ins = dict(zip(lasts, _STAND_INS, strict=False))
        self._originals = {ord(other): last for last, other in self._stand_ins.items()}

    def within(self, texts: Iterable[str]) -> "Markers":
        """Those whose names occur in `texts`."""
        found = self.pattern.findall("\0".join(texts))
        return Markers({name: self.ids[name] for name in found}, self.endings)

    def quoted(self, value: Any) -> Any:
        """JSON data for a template, with a break wherever a name could begin."""
        if isinstance(value, str):
            return self._starts.sub(rf"\g<0>{BREAK}", value)
        if isinstance(value, dict):
            return {self.quoted(key): self.quoted(item) for key, item in value.items()}
        return [self.quoted(item) for item in value] if isinstance(value, list | tuple) else value

    def with_needed_breaks(self, prompt: str) -> str:
        """Only the breaks that stand inside a name. Any other would change ordinary tokens."""
        parts = prompt.split(BREAK)
        whole, kept = "".join(parts), []
        for part, end in zip(parts[:-1], accumulate(map(len, parts)), strict=False):
            kept.append(part + BREAK if self.pattern.match(whole, end - 1) else part)
        return "".join(kept) + parts[-1]

    def masked(self, text: str) -> str:
        """Text for a parser, in which each name ends in another character."""
        return self.pattern.sub(
            lambda name: name[0][:-1] + self._stand_ins.get(name[0][-1], name[0][-1]), text
        )

    def unmasked(self, text: str) -> str:
        """The text that `masked` was given."""
        return text if text.isascii() else text.translate(self._originals)


NO_MARKERS = Markers({})
_markers: WeakKeyDictionary[LanguageModel, Markers] = WeakKeyDictionary()


def markers_of(target: LanguageModel) -> Markers:
    """All that it has."""
    if target not in _markers:
        model, ids = target.weights, {}
        for token in range(model.vocab_size):
            if (control := target.is_control(token)) or model.is_added(token):
                name = model.piece(token, special=True).decode(errors="replace")
                if len(name) > 1 and (control or _MARKUP.fullmatch(name)):
                    ids[name] = token
        _markers[target] = Markers(ids, [name for name in ids if model.ends_text(ids[name])])
    return _markers[target]


class MarkedText:
    """A reply as its parser sees it. A marker gives its name, and a spelled one is masked."""

    def __init__(self, markers: Markers) -> None:
        self._markers = markers
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._reach = max(map(len, markers.ids), default=1)
        self._recent = ""

    @property
    def between_characters(self) -> bool:
        """Whether no character is waiting for more bytes."""
        return not self._decoder.getstate()[0]

    def push(self, token: int, model: Model) -> str:
        """What `token` adds."""
        if name := self._markers.names.get(token):
            self._recent = ""
            # A control token has no bytes, and may stand inside a character.
            return self._decoder.decode(model.piece(token)) or name
        new = self._decoder.decode(model.piece(token))
        if not (new and self._markers.ids):
            return new
        text = self._markers.masked(self._recent + new)
        self._recent = text[-self._reach :]
        return text[-len(new) :]
