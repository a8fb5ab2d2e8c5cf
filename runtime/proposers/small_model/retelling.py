"""A small model with another vocabulary reads the target's text, and its guesses are cut anew."""

from copy import copy
from itertools import groupby
from typing import Self

from ....cython_ext.model import Model
from ...sequence import Sequence
from ...target.model import LoadedModel
from ..protocol import Choices
from ..stepwise import DraftChain
from .frame import frame_of
from .spelling import Spelling
from .text import DraftText, ends_of

# More than a token usually has. No more of a long message is tokenized than could be read.
_CHARACTERS_A_TOKEN = 8
# The chance that a guess is only the start of the target's token: if it ends inside a character,
# if the target would join a line break or a digit to it, and otherwise.
_INSIDE_CHARACTER, _JOINABLE, _INSIDE_WORD = 0.9, 0.2, 0.02
_SEQUELS = (b"\n", b"0")
# What is claimed for the later ones, where one token of the small model makes several.
_REST_OF_TOKEN = 0.9


class Retelling(DraftText):
    """The conversation under the small model's own chat template, and then the answer's bytes."""

    def __init__(self, draft: LoadedModel, target: Model) -> None:
        self._own, self._target = Spelling(draft.weights), Spelling(target)
        self.to_target = self._own.ids_in(self._target)
        self.to_draft = self._target.ids_in(self._own)
        self._frame, self._size = frame_of(draft), draft.size
        self._bos = [draft.weights.bos] if draft.weights.bos >= 0 else [0]
        # New text may join the last tokens. A recurrent state could not go back over them.
        self._recut = 0 if draft.weights.recurrent else 2
        # The same for every text, so its cells stay.
        self._opening = self._frame.opening[: self._size // 4] if self._frame else []
        self.tokens = self._opening.copy()
        # How many of the target's tokens have been told, and how many of our own are final.
        self._covered = self._final = 0

    def follow(self, sequence: Sequence, allowance: int) -> None:
        text, allowance = sequence.tokens, min(allowance, self._size // 2)
        if not self._covered:
            if self._frame and sequence.turns:
                self.tokens = self._opening + self._conversation(sequence.turns, allowance)
                self._covered = sequence.prompt_length
            if not (self._covered and self.tokens):
                self.tokens = self._bos.copy()
            self._final = len(self.tokens)
        before = len(self.tokens)
        self._append(text[max(self._covered, len(text) - allowance) :])
        self._covered = len(text)
        del self.tokens[before : max(len(self.tokens) - allowance, before)]
        if len(self.tokens) > self._size:
            del self.tokens[self._size // 8 + 1 : -allowance]
        self._final = min(self._final, len(self.tokens))

    def spell(self, path: tuple[int, ...]) -> list[int]:
        return self._own.cut(self._target.join(path))

    def offer(self, chain: DraftChain, choices: Choices) -> None:
        last = chain.path[-1] if chain.path else chain.sequence.tokens[-1]
        earlier = dict(chain.after(chain.path[:-1])) if chain.path else {}
        if last not in earlier:
            # The target chose where that token ends, in this text or in the one that was copied.
            choices = self._apart_from(last, choices)
        chain.unfinished = 0
        if not choices or not (word := self._own.pieces[choices[0][0]]):
            chain.ended = True
            return
        start = self._target.pieces[last] if last in earlier else b""
        tokens = self._target.cut(start + word)
        if start and tokens and tokens[0] != last:
            taken = self._replace_last(chain, tokens[0], choices[0][1])
        else:
            tokens = tokens[1:] if start else tokens
            taken = bool(tokens) and self._add_first(chain, tokens[0], choices)
            chain.ended |= not tokens
        if taken and all(chain.add([(token, _REST_OF_TOKEN)]) == token for token in tokens[1:]):
            chain.unfinished = self._unfinished(chain.path)

    def rewound(self, length: int) -> Self:
        other = copy(self)
        other.tokens, other._covered = self._opening.copy(), 0
        return other

    def _replace_last(self, chain: DraftChain, longer: int, probability: float) -> bool:
        """The last guess may be only the start of `longer`. Returns whether the chain took that."""
        last = chain.path[-1]
        chain.retract()
        offered = dict(chain.after(chain.path))
        offered[longer] = offered.get(longer, 0) + offered[last] * probability
        offered[last] *= 1 - probability
        taken = chain.add(_likeliest_first(offered)) == longer
        # Or it would only be asked the same again.
        chain.ended |= not taken
        return taken

    def _add_first(self, chain: DraftChain, first: int, choices: Choices) -> bool:
        """`first` starts the likeliest choice. Returns whether the chain took that."""
        offered = {int(self.to_target[t]): p for t, p in choices[1:] if self._own.pieces[t]}
        offered.pop(-1, None)
        return chain.add(_likeliest_first(offered | {first: choices[0][1]})) == first

    def _conversation(self, turns: tuple[str, ...], allowance: int) -> list[int]:
        """The latest messages. The last of `turns` is what the answer begins with."""
        assert self._frame
        told = self._message(turns[-1], allowance // 2)
        for index in reversed(range(len(turns) - 1)):
            from_user, left = index % 2 == 0, allowance - len(told)
            after = self._frame.to_assistant if from_user else self._frame.to_user
            # The opening is followed by the user's message, however little is left for that.
            if left <= 0 and not from_user:
                break
            told = self._message(turns[index], max(left, 0)) + after + told
        return told

    def _message(self, text: str, allowance: int) -> list[int]:
        reach = _CHARACTERS_A_TOKEN * allowance
        if len(text) > 2 * reach:
            text = text[:reach] + text[len(text) - reach :]
        tokens = self._own.cut(text.encode(errors="replace"))
        first, last = ends_of(len(tokens), allowance)
        return tokens[:first] + tokens[len(tokens) - last :]

    def _append(self, tokens: list[int]) -> None:
        for has_text, run in groupby(tokens, lambda token: bool(self._target.pieces[token])):
            if has_text:
                start = max(len(self.tokens) - self._recut, self._final)
                text = self._own.join(self.tokens[start:]) + self._target.join(list(run))
                self.tokens[start:] = self._own.cut(text)
            else:
                # A control token means something to the small model only if that has it too.
                self.tokens += [own for token in run if (own := int(self.to_draft[token])) >= 0]
                self._final = len(self.tokens)

    def _apart_from(self, last: int, choices: Choices) -> Choices:
        """Those that the target would not have joined to `last`. They share the others' chance."""
        start, known = self._target.pieces[last], self._target.ids
        kept = [
            (token, probability)
            for token, probability in choices
            if not (start and (word := self._own.pieces[token]) and start + word in known)
        ]
        left = 1 - sum(p for _, p in choices) + sum(p for _, p in kept)
        return [(token, min(p / max(left, 0.01), 1)) for token, p in kept]

    def _unfinished(self, path: tuple[int, ...]) -> float:
        if self._target.join(path).decode(errors="replace").endswith("\ufffd"):
            return _INSIDE_CHARACTER
        last = self._target.pieces[path[-1]]
        joinable = any(last + sequel in self._target.ids for sequel in _SEQUELS)
        return _JOINABLE if joinable else _INSIDE_WORD


def _likeliest_first(offered: dict[int, float]) -> Choices:
    return sorted(offered.items(), key=lambda choice: -choice[1])
