"""An engine that notes where each round's time goes, at no cost to an ordinary one."""

import time
from dataclasses import dataclass

from .draft_state import Guesses
from .engine import Engine
from .options import Width
from .planner import Planner, Propose
from .shortlist import Shortlist
from .tree import Tree


@dataclass
class RoundTime:
    """Seconds in the draft, in the target's pass with sampling, and from this round to the next."""

    draft: float = 0.0
    verify: float = 0.0
    whole: float = 0.0
    rows: int = 0


class TimedEngine(Engine):
    """`rounds` holds the latest generation's rounds, all but its last."""

    rounds: list[RoundTime]

    def _planner(self, width: Width, prompt: list[int]) -> Planner:
        self.rounds = []
        return _TimedPlanner(super()._planner(width, prompt), self.rounds)


class _TimedPlanner:
    def __init__(self, planner: Planner, rounds: list[RoundTime]) -> None:
        self._planner, self._rounds = planner, rounds
        self._round, self._started = RoundTime(), 0.0

    def plan(self, text: list[int], behind: int, room: int, propose: Propose) -> Tree:
        now = time.perf_counter()
        if self._round.rows:
            self._round.whole = now - self._started
            self._rounds.append(self._round)
        self._round, self._started = RoundTime(), now

        def timed(width: int, choices: int, shortlist: Shortlist | None) -> Guesses:
            started = time.perf_counter()
            guesses = propose(width, choices, shortlist)
            self._round.draft += time.perf_counter() - started
            return guesses

        return self._planner.plan(text, behind, room, timed)

    def learn(self, path: list[int], tokens: list[int], rows: int, seconds: float) -> None:
        self._round.rows, self._round.verify = rows, seconds
        self._planner.learn(path, tokens, rows, seconds)
