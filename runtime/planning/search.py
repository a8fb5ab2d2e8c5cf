"""Growing every sequence's chain of guesses, likeliest first, while another row pays for itself."""

import heapq
from dataclasses import dataclass, field

from ..target.slot import shared_prefix
from .calibration import Calibration
from .candidates import Candidate, Sources

# Stock kernels work on four rows at a time, so a dear row may be followed by free ones.
_LOOK_AHEAD = 4
# A row always costs something, however flat the measured times are.
_LEAST_CHANCE = 0.02


@dataclass
class Chain:
    """The guesses after one sequence's anchor."""

    guesses: list[int] = field(default_factory=list)
    # For each guess, the chance that the target accepts it and all before it.
    path_probabilities: list[float] = field(default_factory=list)
    # What was on offer after the anchor, and after each guess. Calibration learns from these.
    candidates: list[list[Candidate]] = field(default_factory=list)

    @property
    def expected_tokens(self) -> float:
        """What verifying it should commit."""
        return 1 + sum(self.path_probabilities)

    def cut(self, count: int) -> "Chain":
        """Its first `count` guesses."""
        return Chain(
            self.guesses[:count], self.path_probabilities[:count], self.candidates[: count + 1]
        )


def grow(sources: list[Sources], prices: list[float]) -> list[Chain]:
    """A chain for each of `sources`. `prices[n]` is what n guesses in all cost, in tokens."""
    chains = [Chain() for _ in sources]
    # Each chain's next guess: minus its path probability, the chain's index, and the token.
    frontier: list[tuple[float, int, int]] = []

    def look_ahead(owner: int, path_probability: float) -> None:
        chain = chains[owner]
        chain.candidates.append(sources[owner].candidates(tuple(chain.guesses)))
        token, chance = sources[owner].likeliest(chain.candidates[-1]) or (0, 0.0)
        has_room = len(chain.guesses) < sources[owner].max_guesses
        if has_room and chance * path_probability > _LEAST_CHANCE:
            heapq.heappush(frontier, (-chance * path_probability, owner, token))

    for owner in range(len(sources)):
        look_ahead(owner, 1)
    owners: list[int] = []
    expected, best, count = 0.0, -prices[0], 0
    while frontier:
        negated, owner, token = heapq.heappop(frontier)
        probability, ahead = -negated, prices[len(owners) + 1 :][:_LOOK_AHEAD]
        if all(expected + n * probability - price <= best for n, price in enumerate(ahead, 1)):
            break
        chains[owner].guesses.append(token)
        chains[owner].path_probabilities.append(probability)
        look_ahead(owner, probability)
        owners.append(owner)
        expected += probability
        if expected - prices[len(owners)] > best:
            best, count = expected - prices[len(owners)], len(owners)
    return [chain.cut(owners[:count].count(owner)) for owner, chain in enumerate(chains)]


def grow_level(sources: list[Sources], prices: list[float]) -> list[Chain]:
    """Like `grow`, for a pass in which every chain takes as many rows as the longest."""
    by_depth = prices[:: len(sources)]
    chains = [grow([one], [0.0] * len(by_depth))[0] for one in sources]

    def profit(depth: int) -> float:
        return sum(chain.cut(depth).expected_tokens for chain in chains) - by_depth[depth]

    depth = max(range(len(by_depth)), key=profit)
    return [chain.cut(depth) for chain in chains]


def expected_knowing(old: Chain, new: Chain, calibration: Calibration) -> float:
    """What the lookup's own chain would commit, by what the draft says of its guesses."""
    same = shared_prefix(old.guesses, new.guesses)
    expected = new.cut(same).expected_tokens
    if same == len(old.guesses):
        return expected
    # They part here. The draft may think little of the lookup's guess, and so of all after it.
    claims = {token: (kind, p) for token, kind, p in new.candidates[same]}
    chance = calibration.chance(*claims[old.guesses[same]]) if old.guesses[same] in claims else 0
    scale = [1, *new.path_probabilities][same] * chance / old.path_probabilities[same]
    return expected + scale * sum(old.path_probabilities[same:])
