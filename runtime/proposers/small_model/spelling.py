"""A model's tokens as bytes, and any bytes as its tokens."""

import re

import numpy as np
from numpy.typing import NDArray

from ....cython_ext.model import Model
from ...checks import NATIVE_ERRORS

# What `surrogateescape` makes of bytes that are no whole character.
_STRAY = re.compile("([\udc80-\udcff]+)")
_LONGEST_MATCH = 16


class Spelling:
    """A control token has no bytes, and no text is ever cut into one."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.pieces = [model.piece(token) for token in range(model.vocab_size)]
        # A later token wins, so that a letter is not its byte fallback.
        self.ids = {piece: token for token, piece in enumerate(self.pieces) if piece}
        self._controls = {
            model.piece(token, special=True): token
            for token, piece in enumerate(self.pieces)
            if not piece
        }

    def ids_in(self, other: "Spelling") -> NDArray[np.int32]:
        """For each token, the one of `other` with the same bytes or the same name, or else -1."""
        ids = np.array([other.ids.get(piece, -1) for piece in self.pieces], np.int32)
        for name, token in self._controls.items():
            ids[token] = other._controls.get(name, -1) if name else -1
        return ids

    def join(self, tokens: list[int] | tuple[int, ...]) -> bytes:
        """Their text."""
        return b"".join(self.pieces[token] for token in tokens)

    def cut(self, text: bytes) -> list[int]:
        """The tokens of a stretch of text, which may start or end inside a character."""
        tokens: list[int] = []
        for index, part in enumerate(_STRAY.split(text.decode(errors="surrogateescape"))):
            if data := part.encode(errors="surrogateescape"):
                tokens += (index % 2 == 0 and self._tokenized(data)) or self._matched(data)
        return tokens

    def _tokenized(self, text: bytes) -> list[int] | None:
        """None if the tokenizer cannot spell it, or would change it."""
        # Line breaks at the very end of a text get tokens that they never have before a word.
        sequel = b"A" if text.endswith(b"\n") else b""
        try:
            tokens = self._model.tokenize(text + sequel, midway=True, special=False)
        except NATIVE_ERRORS:
            return None
        tokens = tokens[: len(tokens) - len(sequel)]
        return tokens if min(tokens, default=0) >= 0 and self.join(tokens) == text else None

    def _matched(self, text: bytes) -> list[int]:
        """The longest token at each place. A byte that has none is left out."""
        tokens, at = [], 0
        while at < len(text):
            ends = range(min(at + _LONGEST_MATCH, len(text)), at, -1)
            end = next((end for end in ends if text[at:end] in self.ids), None)
            if end:
                tokens.append(self.ids[text[at:end]])
            at = end or at + 1
        return tokens
