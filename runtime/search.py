"""Growing the tree of guesses, likeliest first, while another row pays for itself."""

import heapq
from dataclasses import dataclass

from .calibration import BOTH, DRAFT_FIRST, DRAFT_LATER, LOOKUP, RIVAL, Calibration
from .draft_state import Guesses
from .lookup import TAIL, Lookup
from .tree import Tree

# Stock kernels work on four rows at a time, so a dear row may be followed by free ones.
_LOOK_AHEAD = 4
# A row always costs something, however flat the measured times are.
_LEAST_CHANCE = 0.02

# A possible next token: its id, the kind of guess, and the probability that it claims.
Candidate = tuple[int, int, float]


@dataclass(slots=True)
class Node:
    """One row of the tree. `reach` is the chance that the target accepts the path to it."""

    token: int
    parent: int
    depth: int
    reach: float
    tail: tuple[int, ...]
    # Where the lookup's next token stands in the text, and how long its match is.
    source: int
    matched: int
    candidates: list[Candidate]
    first_child: int = 0


@dataclass(frozen=True)
class Budget:
    """`prices[n]` is what a pass over n nodes costs, in tokens that the time could have made."""

    prices: list[float]
    leaves: int
    depth: int


def grow(
    guesses: Guesses, lookup: Lookup, calibration: Calibration, budget: Budget
) -> tuple[list[Node], float]:
    """The nodes most worth verifying, and their expected tokens less their price."""
    text, prices = lookup.text, budget.prices
    nodes: list[Node] = []
    frontier: list[tuple[float, int, int]] = []

    def add(node: Node) -> None:
        if node.depth < budget.depth:
            copied = text[node.source] if node.matched else None
            slot = guesses[node.depth] if node.depth < len(guesses) else []
            node.candidates = _candidates(slot, node.depth, copied, node.matched)
            left = 1.0
            for token, kind, claim in node.candidates:
                chance = min(calibration.chance(kind, claim), left)
                left -= chance
                if chance * node.reach > _LEAST_CHANCE:
                    heapq.heappush(frontier, (-chance * node.reach, len(nodes), token))
        nodes.append(node)

    add(Node(text[-1], -1, 0, 1.0, tuple(text[-TAIL:]), *lookup.find_end(), []))
    expected, leaves = 1.0, 1
    best, count = expected - prices[1], 1
    while frontier and (size := len(nodes)) < len(prices) - 1:
        reach, index, token = heapq.heappop(frontier)
        reach, parent = -reach, nodes[index]
        for more, price in enumerate(prices[size + 1 : size + 1 + _LOOK_AHEAD], 1):
            if expected + more * reach - price > best:
                break
        else:
            break
        if not parent.first_child:
            parent.first_child = size
        elif leaves < budget.leaves:
            leaves += 1
        else:
            continue
        tail = (*parent.tail[1 - TAIL :], token)
        if parent.matched and text[parent.source] == token and parent.source + 1 < len(text):
            source, matched = parent.source + 1, parent.matched + 1
        else:
            source, matched = lookup.find(tail)
        add(Node(token, index, parent.depth + 1, reach, tail, source, matched, []))
        expected += reach
        if expected - prices[size + 1] > best:
            best, count = expected - prices[size + 1], size + 1
    return nodes[:count], best


def _candidates(
    slot: list[tuple[int, float]], depth: int, copied: int | None, matched: int
) -> list[Candidate]:
    """The draft's tokens for a slot merged with the lookup's, likeliest first."""
    if copied is None:
        kind = DRAFT_LATER if depth else DRAFT_FIRST
        return [(token, kind, chance) for token, chance in slot]
    trust = min(matched / (matched + 4), 0.9)
    merged: list[Candidate] = []
    kind, claim = LOOKUP, trust * (1 - slot[0][1] / 2) if slot else trust
    for token, chance in slot:
        if token == copied:
            kind, claim = BOTH, 1 - (1 - chance) * (1 - trust)
        else:
            merged.append((token, RIVAL, chance * (1 - trust)))
    merged.insert(sum(other[2] > claim for other in merged), (copied, kind, claim))
    return merged


def arrange(nodes: list[Node]) -> tuple[list[Node], Tree]:
    """The nodes with the likeliest chain first, and the tree that they make in that order."""
    order = [0]
    while 0 < (child := nodes[order[-1]].first_child) < len(nodes):
        order.append(child)
    if len(order) == len(nodes):
        return nodes, Tree.chain([node.token for node in nodes], varying=True)
    order += [index for index in range(len(nodes)) if index not in order]
    ordered = [nodes[index] for index in order]
    parents = [-1, *(order.index(node.parent) for node in ordered[1:])]
    return ordered, Tree([node.token for node in ordered], parents, varying=True)
