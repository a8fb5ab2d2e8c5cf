"""`Sequence`: all that belongs to one generation."""

import secrets
import time
from collections import deque
from dataclasses import dataclass
from queue import SimpleQueue

from ..cython_ext.context import Scores
from ..cython_ext.model import Model
from ..cython_ext.sampler import Sampler
from ..formats.errors import DFlashError
from .options import Width
from .target.slot import Slot
from .text.guide import Guide
from .text.job import Job


@dataclass(frozen=True)
class Update:
    """What one step did for a sequence, as its reader gets it."""

    # The text now has this many tokens, and the first `guessed` of the new ones were guesses.
    length: int
    guessed: int
    # How many guesses were verified, right or wrong.
    guesses: int
    # How many are in the target's cache.
    cached: int
    time: float


class Sequence:
    """A prompt and its answer so far. Its last token, the anchor, is in no cache yet.

    Whichever thread steps the scheduler writes to it. Its reader only takes `updates`, and may set
    `aborted`.
    """

    def __init__(
        self, model: Model, job: Job, width: Width, context: int, max_unread: float
    ) -> None:
        prompt, params = job.prompt, job.params
        self.tokens, self.prompt_length = prompt.copy(), len(prompt)
        self.params, self.width, self._context = params, width, context
        self.turns, self.sampled = job.turns, params.temperature > 0
        self.user_messages = job.user_messages
        # The request that it is part of. The server's can have several sequences.
        self.group = job.group or object()
        self.max_length = min(len(prompt) + (params.max_tokens or context), context)
        seed = secrets.randbelow(2**32 - 1) if params.seed is None else params.seed
        self.guide = Guide(model, job.format, job.rules, self.tokens) if job.rules else None
        least = self.max_length if params.ignore_eos else params.min_tokens
        if params.grammar is not None:
            # Like any constraint, it may leave nothing but the end.
            least = 0
        # It appends to `tokens`.
        self.sampler = Sampler(model, params, seed, self.tokens, self.max_length, self.guide, least)
        # For each token of the prompt after the first, if they are asked for.
        self.prompt_scores: list[Scores] = []

        self.slot: Slot | None = None
        # When it first got one, and how much of the prompt was there already.
        self.started, self.cached_tokens = 0.0, 0
        self.uses_draft = width != 1
        # It was in a pass that failed, and runs alone until it has made a token.
        self.suspect = False

        self.updates: deque[Update] = deque()
        # With this many unread, it pauses.
        self.max_unread = max_unread
        # Rung after each step, for a reader that waits while another thread runs it.
        self.wakeup: SimpleQueue[None] = SimpleQueue()
        self.reader = 0
        self.error: DFlashError | None = None
        self.aborted = self.retired = False

    @property
    def room(self) -> int:
        """How many more tokens may come."""
        return self.max_length - len(self.tokens)

    @property
    def cached(self) -> int:
        """How many of its tokens its slot holds."""
        return len(self.slot.tokens) if self.slot else 0

    @property
    def scoring(self) -> bool:
        """Whether logprobs of its prompt are still wanted."""
        return self.params.prompt_logprobs and len(self.prompt_scores) < self.prompt_length - 1

    @property
    def reusable(self) -> int:
        """How many of its tokens may come from a slot's last text."""
        if self.scoring or not (self.started or self.params.cache_prompt):
            return len(self.prompt_scores)
        return len(self.tokens)

    @property
    def most_cached(self) -> int:
        """The same, but the last token has to be run, for its logits."""
        return min(self.reusable, len(self.tokens) - 1)

    @property
    def free_cells(self) -> int:
        """How many rows its slot has room for, the anchor's among them."""
        return self._context - len(self.tokens) + 1

    @property
    def finished(self) -> bool:
        """Whether it has ended, for any reason."""
        stopped = self.aborted or self.error is not None or self.params.cancelled
        return stopped or self.sampler.ended or not self.room

    @property
    def drained(self) -> bool:
        """Whether its reader has had every update."""
        # In this order, since its last update comes before it retires.
        return self.retired and not self.updates

    @property
    def paused(self) -> bool:
        """Whether its reader has fallen behind."""
        return len(self.updates) >= self.max_unread and not self.suspect

    @property
    def decoding(self) -> bool:
        """Whether the answer has begun, and its slot holds all but the anchor."""
        return self.prompt_length <= self.cached == len(self.tokens) - 1

    def noise(self, depth: int, tokens: list[int]) -> list[float]:
        """What the sampler will add to the logits of `tokens`, after `depth` guesses."""
        return self.sampler.noise(len(self.tokens) + depth, tokens)

    def can_fork_after(self, other: "Sequence") -> bool:
        """Whether `other` is now reading this same prompt, which then need not be read twice."""
        reading = len(other.tokens) == other.prompt_length and not other.paused
        may_share = self.params.cache_salt == other.params.cache_salt
        reuses_all = self.reusable == len(self.tokens)
        return reading and may_share and reuses_all and self.tokens == other.tokens

    def commit(self, guessed: int = 0, guesses: int = 0) -> None:
        """Hand the reader what has been sampled since the last time."""
        now = time.perf_counter()
        self.updates.append(Update(len(self.tokens), guessed, guesses, self.cached, now))

    def retire(self) -> None:
        """Let go of the models, however long a stream keeps this sequence alive."""
        self.slot = self.guide = None
        self.sampler.close()
        self.retired = True
