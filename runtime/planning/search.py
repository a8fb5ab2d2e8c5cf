"""Growing every sequence's tree of guesses, likeliest first, while another row pays for itself."""

import heapq
from dataclasses import dataclass, field

from ..proposers.protocol import Choices, Guesses
from ..target.tree import Tree
from .calibration import BOTH, LOOKUP, LOOKUP_ALONE, RIVAL, Calibration, draft_kind

# Stock kernels work on four rows at a time, so a dear row may be followed by free ones.
_LOOK_AHEAD = 4
# A row always costs something, however flat the measured times are.
_LEAST_CHANCE = 0.02
# How strongly a match counts beside a draft. A token that the draft did not list starts with a
# share of what its list leaves, and a little more for drafts that are sure and wrong.
_MATCH_EVIDENCE = 3.0
_UNLISTED_SHARE = 0.2
_LEAST_PROBABILITY = 0.01

# A possible next token: its id, the kind of guess, and the probability that its proposer gives it.
Candidate = tuple[int, int, float]


@dataclass(frozen=True)
class Root:
    """One sequence's anchor, what guesses after it, and how large its tree may get."""

    anchor: int
    lookup: Guesses
    draft: Guesses | None
    max_guesses: int
    max_branches: int


@dataclass(slots=True)
class Node:
    """One row of a tree. `path` is the guesses from the anchor up to and with this one."""

    token: int
    parent: int
    path: tuple[int, ...] = ()
    path_probability: float = 1.0
    candidates: list[Candidate] = field(default_factory=list)
    has_child: bool = False


def as_tree(nodes: list[Node]) -> Tree:
    """The rows that verify `nodes`."""
    return Tree([node.token for node in nodes], [node.parent for node in nodes])


def expected_tokens(nodes: list[Node]) -> float:
    """What verifying `nodes` should commit."""
    return sum(node.path_probability for node in nodes)


def grow(roots: list[Root], prices: list[float], calibration: Calibration) -> list[list[Node]]:
    """Each root's nodes. `prices[n]` is what n guesses in all cost, in tokens."""
    trees: list[list[Node]] = [[] for _ in roots]
    branches = [1] * len(roots)
    frontier: list[tuple[float, int, int, int]] = []

    def add(owner: int, node: Node) -> None:
        node.candidates = _candidates(roots[owner], node.path)
        left = 1.0
        for token, kind, probability in node.candidates:
            chance = min(calibration.chance(kind, probability), left)
            left -= chance
            if (reached := chance * node.path_probability) > _LEAST_CHANCE:
                heapq.heappush(frontier, (-reached, owner, len(trees[owner]), token))
        trees[owner].append(node)

    for owner, root in enumerate(roots):
        add(owner, Node(root.anchor, -1))
    owners: list[int] = []
    expected, best, count = 0.0, -prices[0], 0
    while frontier:
        negated, owner, index, token = heapq.heappop(frontier)
        ahead = enumerate(prices[len(owners) + 1 :][:_LOOK_AHEAD], 1)
        if not any(expected - more * negated - price > best for more, price in ahead):
            break
        root, parent = roots[owner], trees[owner][index]
        if len(trees[owner]) > root.max_guesses:
            continue
        if parent.has_child:
            if branches[owner] == root.max_branches:
                continue
            branches[owner] += 1
        parent.has_child = True
        add(owner, Node(token, index, (*parent.path, token), -negated))
        owners.append(owner)
        expected -= negated
        if expected - prices[len(owners)] > best:
            best, count = expected - prices[len(owners)], len(owners)
    for owner in owners[count:]:
        trees[owner].pop()
    return trees


def grow_level(
    roots: list[Root], prices: list[float], calibration: Calibration
) -> list[list[Node]]:
    """Like `grow`, for a pass in which every chain takes as many rows as the longest."""
    by_depth = prices[:: len(roots)]
    chains = [grow([root], [0.0] * len(by_depth), calibration)[0] for root in roots]

    def profit(depth: int) -> float:
        return sum(expected_tokens(chain[: depth + 1]) for chain in chains) - by_depth[depth]

    depth = max(range(len(by_depth)), key=profit)
    return [chain[: depth + 1] for chain in chains]


def _candidates(root: Root, path: tuple[int, ...]) -> list[Candidate]:
    """The draft's choices after `path`, merged with the lookup's. Likeliest first."""
    drafted: Choices = root.draft(path) if root.draft else []
    if not (looked_up := root.lookup(path)):
        return [(token, draft_kind(len(path)), probability) for token, probability in drafted]
    copied, trust = looked_up[0]
    if not drafted:
        return [(copied, LOOKUP, trust)]
    # The match multiplies the odds of its token, so a draft that is sure of another still wins.
    weights = dict(drafted)
    unlisted = max(1 - sum(weights.values()), 0)
    kind = BOTH if copied in weights else LOOKUP_ALONE
    own = weights.pop(copied, _UNLISTED_SHARE * unlisted + _LEAST_PROBABILITY)
    raised = own * (1 + _MATCH_EVIDENCE * trust / (1 - trust))
    total = 1 - own + raised
    merged = [(token, RIVAL, probability / total) for token, probability in weights.items()]
    merged.append((copied, kind, raised / total))
    return sorted(merged, key=lambda candidate: -candidate[2])
