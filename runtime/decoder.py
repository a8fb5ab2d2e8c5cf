"""The decode loop: a prompt in, then rounds of guess, verify, accept and roll back."""

import time
from dataclasses import dataclass
from pathlib import Path

from ..cython_ext.sampler import Sampler
from ..formats.errors import warn
from .draft_state import DraftState, Guesses
from .planner import Planner
from .shortlist import Shortlist
from .target_cache import Saved, TargetCache
from .tree import Tree

# A later turn often rewrites the last few tokens of this one's prompt, such as a thinking tag.
_LANDMARK_MARGIN = 8


@dataclass(eq=False)
class Text:
    """One generation in progress. Its last token, the anchor, is never in the target's cache."""

    tokens: list[int]
    prompt_length: int
    sampler: Sampler
    planner: Planner
    drafting: bool = True
    # Its caches, while another generation has the decoder.
    parked: tuple[Saved, object] | None = None
    finished: bool = False

    def finish(self) -> None:
        """Leave the caches for the next prompt to build on."""
        self.finished, self.parked = True, None


class Decoder:
    """A target and its draft, kept in step. They serve one `Text` at a time."""

    def __init__(
        self, target: TargetCache, draft: DraftState | None, draft_path: Path | None
    ) -> None:
        self.target, self.draft = target, draft
        self._draft_path = draft_path
        self._owner: Text | None = None
        self._spoilt = False

    def serve(self, text: Text) -> None:
        """Make the caches those of `text`, setting aside any other unfinished one's."""
        if self._owner is text:
            return
        if self._owner and not self._owner.finished and self.target.tokens:
            self._owner.parked = self.target.save(), self.draft and self.draft.save()
        if self._spoilt:
            self.reset()
        self._owner = text
        if text.parked:
            (target, draft), text.parked = text.parked, None
            self.target.restore(target)
            if self.draft:
                self.draft.restore(draft)
            self._spoilt = not text.drafting
        else:
            self._reuse_prefix(text.tokens[:-1])
            # An answer under way has no caches only if parking them was cut short.
            anchor = len(text.tokens) - 1
            while anchor >= text.prompt_length and (start := len(self.target.tokens)) < anchor:
                self._read(text, start, min(start + self.target.chunk, anchor))

    def reset(self) -> None:
        """Empty both caches, as after a step that was cut short."""
        self._owner, self._spoilt = None, False
        self.target.wipe()
        if self.draft:
            self.draft.wipe()

    def _reuse_prefix(self, tokens: list[int]) -> None:
        pairs = zip(tokens, self.target.tokens, strict=False)
        shared = next((i for i, (new, old) in enumerate(pairs) if new != old), len(tokens))
        kept = self.target.rewind(shared)
        if self.draft and (needed := self.draft.rewind(kept)) < kept:
            self.target.rewind(needed)

    def read_prompt(self, text: Text) -> int | None:
        """Run the prompt's next chunk. After the last, returns the first token of the answer."""
        target = self.target
        start, landmark = len(target.tokens), len(text.tokens) - _LANDMARK_MARGIN
        end = min(start + target.chunk, len(text.tokens))
        if target.model.recurrent and start < landmark:
            end = min(end, landmark)
        self._read(text, start, end)
        if end == landmark:
            target.mark()
        if end < len(text.tokens):
            return None
        text.tokens.append(text.sampler.choose(target.context, end - start - 1))
        return text.tokens[-1]

    def _read(self, text: Text, start: int, end: int) -> None:
        self.target.extend(text.tokens[start:end])
        if self.draft:
            self.draft.append(self.target.context.features(range(end - start)), range(start, end))
            self.draft.project()

    def round(self, text: Text, wanted: int) -> tuple[list[int], int]:
        """Commit 1 to `wanted` tokens. Returns them, and how many of them had been guessed."""
        target, anchor = self.target, len(text.tokens) - 1
        # Tokens that were accepted off the trunk still have to enter the cache.
        behind = text.tokens[len(target.tokens) : anchor]
        room = min(wanted, target.size - anchor - 1)
        tree = text.planner.plan(text.tokens, len(behind), room, self._propose)

        started = time.perf_counter()
        target.verify(behind, tree)
        path, tokens = self._accept(text, tree, len(behind), wanted)
        if self.draft:
            features = target.context.features([len(behind) + node for node in path])
            self.draft.append(features, range(anchor, anchor + len(path)))
        target.keep(len(behind) + sum(node == depth for depth, node in enumerate(path)))
        text.planner.learn(
            path, tokens, len(behind) + len(tree.tokens), time.perf_counter() - started
        )

        text.tokens += tokens
        return tokens, len(tokens) - (tree.child(path[-1], tokens[-1]) is None)

    def _accept(
        self, text: Text, tree: Tree, first_row: int, wanted: int
    ) -> tuple[list[int], list[int]]:
        """Draw the target's token at each node, and descend while a child guessed it."""
        path, tokens = [0], []
        while True:
            tokens.append(token := text.sampler.choose(self.target.context, first_row + path[-1]))
            child = tree.child(path[-1], token)
            if child is None or len(tokens) == wanted or self.target.model.ends_text(token):
                return path, tokens
            path.append(child)

    def _propose(self, width: int, choices: int, shortlist: Shortlist | None) -> Guesses:
        text = self._owner
        if not (self.draft and text and text.drafting):
            return []
        guesses = self.draft.propose(
            text.tokens[-1], len(text.tokens) - 1, width, choices, shortlist
        )
        if guesses is None:
            text.drafting, self._spoilt = False, True
            warn(
                f"{self._draft_path}: its output is not finite, so this text goes on without it. "
                "Check it with `dflash-gguf validate --probe`; --cache-type f32 may help."
            )
        return guesses or []
