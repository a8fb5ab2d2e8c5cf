"""What the target is asked while it is recorded. Each text has a number, which decides that."""

import hashlib
import json
import os
import random
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Protocol

from ..formats.errors import DFlashError
from ..formats.files import user_path
from ..formats.prompts import UNNAMED_TASK, TaskPrompt, naming_its_line, parse_prompts
from ..formats.text import MAX_INPUT_BYTES, read_text
from ..runtime.checks import check_json
from ..runtime.options import Request
from ..runtime.target.model import LanguageModel
from ..runtime.text.job import full_prompt, require_answerable
from ..runtime.text.prompts import tokens_within_context
from .options import Prompts

LEAST_PROMPTS = 48
# The texts that measure the draft, and never train it: every twelfth, up to 64 of them.
HELD_OUT = range(0, 64 * 12, 12)
# For a prompt that has been answered before.
_OTHER_ANSWER: dict[str, Any] = {"temperature": 0.7, "min_p": 0.05}

# Left to itself, a small model opens most requests with the same two words.
_OPENINGS = (
    *("Write", "Write a", "Compose", "Create", "Describe", "Explain", "List", "Give", "Tell me"),
    *("Compare", "Suggest", "Solve", "Find", "Calculate", "Implement", "Rewrite", "Translate"),
    *("What", "What is", "Why", "How", "How many", "Who", "When", "Where", "Which", "Is"),
    *("Imagine", "Suppose", "If", "A", "The", "In", "There are", "My", "I", "You are"),
    *("Please", "Given", "Here is"),
)
_WRITTEN_TOKENS = 96
_WRITING: dict[str, Any] = {"temperature": 1.0, "top_k": 100, "min_p": 0.01}
_PLACEHOLDER = "QUESTION"

# It yields the requests that write a prompt and is sent their text. It returns the request whose
# answer is to be recorded, or None to pass this number over.
Asking = Generator[Request, str, Request | None]


class Source(Protocol):
    """Prompts for any number of texts."""

    def longest(self, target: LanguageModel) -> int:
        """Check the prompts, and return the most tokens that one has."""

    def ask(self, target: LanguageModel, number: int) -> Asking:
        """What to ask for text `number`."""


def said_by(target: LanguageModel, tokens: Sequence[int]) -> str:
    """The text of `tokens`, up to where they end a message."""
    message = takewhile(lambda token: not target.marks_message(token), tokens)
    return b"".join(map(target.weights.piece, message)).decode(errors="ignore")


def load_prompts(given: Prompts) -> list[TaskPrompt]:
    """Each prompt once, in an order that depends only on what the prompts say."""
    if isinstance(given, str | os.PathLike):
        prompts = parse_prompts(read_text(user_path(given), MAX_INPUT_BYTES), os.fspath(given))
    else:
        prompts = [_as_prompt(item, f"prompts[{at}]") for at, item in enumerate(given)]
    distinct = {_digest(prompt): prompt for prompt in map(_unanswered, reversed(prompts))}
    if len(distinct) < LEAST_PROMPTS:
        # The command passes the lines of a file that it has read.
        file = prompts[0].origin.rpartition(", line ")[0] if prompts else ""
        subject = given if isinstance(given, str | os.PathLike) else file or "prompts"
        cause = f"it has {len(distinct)} different prompts, and training needs {LEAST_PROMPTS}"
        fix = "Give more, or leave out --prompts to have the target write its own."
        raise DFlashError(subject, cause, fix)
    return [distinct[digest] for digest in sorted(distinct)]


def digest_of(prompts: Sequence[TaskPrompt]) -> str:
    """It tells one set of loaded prompts from another."""
    return hashlib.sha256(b"".join(map(_digest, prompts))).hexdigest()


def _as_prompt(item: Any, origin: str) -> TaskPrompt:
    if isinstance(item, TaskPrompt):
        return item
    fix = "Give a string or a list of messages."
    if not (isinstance(item, str | list) and item):
        raise DFlashError(origin, "it is no prompt", fix)
    check_json(origin, item, fix)
    return TaskPrompt(UNNAMED_TASK, item, origin)


def _unanswered(prompt: TaskPrompt) -> TaskPrompt:
    """A log of traffic often has the answer too, which the target has to give anew."""
    match prompt.prompt:
        case [*earlier, {"role": "assistant"}] if earlier:
            return _unanswered(replace(prompt, prompt=earlier))
    return prompt


def _digest(prompt: TaskPrompt) -> bytes:
    return hashlib.sha256(json.dumps(prompt.prompt, sort_keys=True).encode()).digest()


@dataclass(frozen=True)
class GivenPrompts:
    """A user's prompts. Once all have been answered, they are answered again with sampling."""

    prompts: Sequence[TaskPrompt]
    # Those of every request.
    options: dict[str, Any]

    def longest(self, target: LanguageModel) -> int:
        # A template takes milliseconds, and treats one user's message much like another.
        lengths, messages = {}, []
        for at, prompt in enumerate(self.prompts):
            with naming_its_line(prompt):
                if isinstance(prompt.prompt, str):
                    lengths[at] = len(tokens_within_context(target, prompt.prompt))
                else:
                    messages.append(at)
        longest = sorted(lengths, key=lengths.__getitem__)[-8:]
        tried = (self.prompts[at] for at in [*messages, *longest])
        return max(require_answerable(target, prompt, self.options) for prompt in tried)

    def ask(self, target: LanguageModel, number: int) -> Asking:
        yield from ()
        again, at = divmod(number, len(self.prompts))
        if again and (at in HELD_OUT or number in HELD_OUT):
            return None
        sampling: dict[str, Any] = _OTHER_ANSWER | {"seed": number} if again else {}
        return Request(self.prompts[at].prompt, **self.options, **sampling)


@dataclass(frozen=True)
class WrittenPrompts:
    """The target writes each prompt, given its template up to where a user's message starts."""

    # Those of every request.
    options: dict[str, Any]

    def longest(self, target: LanguageModel) -> int:
        _, tokens = full_prompt(target, Request(_PLACEHOLDER, **self.options))
        # As text, a prompt may be cut into more tokens than it was written in.
        if (longest := len(tokens) + 2 * _WRITTEN_TOKENS) >= target.size:
            cause = f"it is {target.size}, and the prompts that the target writes need more"
            raise DFlashError("context", cause, f"Give over {longest}, or use --prompts.")
        return longest

    def ask(self, target: LanguageModel, number: int) -> Asking:
        frame, _ = full_prompt(target, Request(_PLACEHOLDER, **self.options))
        before, _, after = frame.rpartition(_PLACEHOLDER)
        opening = random.Random(number).choice(_OPENINGS)
        request = Request(
            before + opening, raw=True, seed=number, max_tokens=_WRITTEN_TOKENS, **_WRITING
        )
        text = opening + (yield request)
        # Some templates end a message with plain words.
        if closing := after.strip().partition("\n")[0]:
            text = text.partition(closing)[0]
        return Request(text.strip(), **self.options)
