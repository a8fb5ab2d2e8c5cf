"""`--width auto` on a simulated machine, with a scripted draft: nothing here is timed."""

import random
from collections import Counter

import pytest

from dflash_gguf.runtime.calibration import DRAFT_FIRST, LOOKUP, Calibration
from dflash_gguf.runtime.costs import PassCosts
from dflash_gguf.runtime.draft_policy import BlockChoice
from dflash_gguf.runtime.lookup import Lookup
from dflash_gguf.runtime.pass_shapes import PassShapes
from dflash_gguf.runtime.planner import AutoWidth, Experience
from dflash_gguf.runtime.search import Budget, arrange, grow
from dflash_gguf.runtime.shortlist import Shortlist

NOVEL = list(range(1000, 3000))


class Simulation:
    """A pass costs 1 and `slope` for each further row; a block costs 0.02 a slot."""

    def __init__(self, slope):
        self.slope, self.now, self.rng = slope, 0.0, random.Random(0)
        self.known = Experience(BlockChoice(16), leaves=8, vocab_size=4000, trims=False)
        self.rows, self.blocks = [], []

    def speed(self, truth, right, depth=16):
        """Tokens a unit of time, when a slot before `depth` is right with probability `right`."""
        text, started, behind = truth[:8], self.now, 0
        planner = AutoWidth(self.known, text, lambda: self.now)

        def propose(width, choices, shortlist):
            self.now += 0.02 * width
            self.blocks.append(width)
            ahead = enumerate(truth[len(text) :][: width - 1])
            return [[(t if i < depth and self.rng.random() < right else 1, 0.8)] for i, t in ahead]

        while room := len(truth) - len(text) - 1:
            tree = planner.plan(text, behind, room - 1, propose)
            path = [0]
            while child := tree.child(path[-1], truth[len(text) + len(path) - 1]):
                path.append(child)
            tokens = truth[len(text) :][: len(path)]
            self.rows.append(behind + len(tree.tokens))
            cost = 1 + self.slope * (self.rows[-1] - 1)
            self.now += cost
            planner.learn(path, tokens, self.rows[-1], cost * self.rng.lognormvariate(0, 0.03))
            behind = sum(node != at for at, node in enumerate(path))
            text = text + tokens
        return (len(text) - 8) / (self.now - started)


@pytest.mark.parametrize("slope", [0.02, 0.15, 0.5])
def test_auto_is_close_to_the_best_fixed_width(slope):
    def fixed(width):
        return sum(0.8**i for i in range(width)) / (1 + slope * (width - 1) + 0.02 * width)

    assert Simulation(slope).speed(NOVEL, right=0.8) > 0.88 * max(map(fixed, range(2, 17)))


def test_a_confidently_wrong_draft_costs_little_and_is_used_again_once_it_is_right():
    simulation = Simulation(0.1)
    assert simulation.speed(NOVEL[:265], right=0) > 0.95
    assert len(simulation.blocks) < len(simulation.rows) / 5
    assert simulation.speed(NOVEL, right=0.9) > 2


def test_rows_that_cost_a_whole_pass_each_are_not_verified():
    simulation = Simulation(1.0)
    assert simulation.speed(NOVEL, right=0.8) > 0.95
    assert Counter(simulation.rows[-500:])[1] > 450


def test_the_block_shrinks_when_its_tail_is_never_right():
    simulation = Simulation(0.1)
    simulation.speed(NOVEL, right=1, depth=2)
    assert Counter(simulation.blocks[-100:]).most_common(1)[0][0] == 4


def test_repeated_text_is_copied_without_the_draft():
    assert Simulation(0.05).speed(NOVEL[:40] * 20, right=0) > 4


def lookup_of(text):
    lookup = Lookup()
    lookup.add(text)
    return lookup


def test_the_tree_takes_the_likeliest_paths_that_pay():
    guesses = [[(10, 0.6), (11, 0.3)], [(20, 0.9), (21, 0.05)], [(30, 0.3)]]
    budget = Budget([0.2 * rows for rows in range(17)], leaves=8, depth=8)
    nodes, value = grow(guesses, lookup_of([1, 2]), Calibration(), budget)
    _, tree = arrange(nodes)
    assert (tree.tokens, tree.parents) == ([2, 10, 20, 11, 20], [-1, 0, 1, 0, 3])
    assert value == pytest.approx(1 + 0.6 + 0.54 + 0.3 + 0.27 - 5 * 0.2)


def test_any_tree_keeps_its_limits_and_puts_a_whole_trunk_first():
    rng = random.Random(0)
    for _ in range(300):
        slots = range(rng.randint(0, 7))
        guesses = [[(t, rng.random() / 2) for t in rng.sample(range(6), 3)] for _ in slots]
        prices = [0.03 * rows for rows in range(rng.randint(2, 17))]
        budget = Budget(prices, leaves=rng.randint(1, 8), depth=rng.randint(0, 9))
        lookup = lookup_of(rng.choices(range(6), k=rng.randint(1, 30)))
        nodes, tree = arrange(grow(guesses, lookup, Calibration(), budget)[0])

        size = len(tree.tokens)
        trunk = next((i for i in range(size) if tree.parents[i] != i - 1), size)
        assert all(parent < node for node, parent in enumerate(tree.parents))
        assert trunk - 1 not in tree.parents
        assert len(set(zip(tree.parents, tree.tokens, strict=True))) == size < len(prices)
        assert len(set(range(size)) - set(tree.parents)) <= budget.leaves
        assert max(node.depth for node in nodes) <= budget.depth


def test_the_lookup_prefers_the_longer_match_to_the_later_one():
    assert lookup_of([9, 1, 2, 3, 4, 50, 3, 4, 60, 9, 1, 2, 3, 4]).find_end() == (5, 5)
    assert lookup_of([1, 2, 3]).find_end() == (0, 0)


def test_calibration_learns_each_kind_apart():
    calibration = Calibration()
    for turn in range(400):
        calibration.record(DRAFT_FIRST, 0.8, turn % 4 == 0)
    assert calibration.chance(DRAFT_FIRST, 0.8) == pytest.approx(0.25, abs=0.03)
    assert calibration.chance(LOOKUP, 0.8) == pytest.approx(0.8)


def test_costs_keep_their_shape_while_the_machine_drifts():
    costs, rng = PassCosts(16), random.Random(0)
    for turn in range(600):
        rows = rng.choice([1, 2, 4, 8])
        costs.record(rows, (0.8 + 0.2 * rows) * 2 ** (turn / 300) * (10 if turn % 97 == 50 else 1))
    assert [costs.relative[rows] for rows in (1, 4, 8)] == pytest.approx([1, 1.6, 2.4], rel=0.08)
    assert costs.one_row == pytest.approx(4, rel=0.1)


def test_passes_keep_a_shape_until_the_padding_outweighs_a_change():
    shapes = PassShapes()
    assert [shapes.fit(rows) for rows in (1, 3, 2, 4, 1, 7, 3)] == [1, 4, 4, 4, 4, 8, 8]
    assert [shapes.fit(1) for _ in range(30)][-1] == 1


def test_the_shortlist_covers_recent_tokens_and_gives_way_when_it_keeps_missing():
    shortlist = Shortlist(100_000)
    shortlist.add([5, 90_000, 7, 90_000, 80_000])
    assert (shortlist.extra, shortlist.useful) == ([90_000, 80_000], True)
    shortlist.add(range(50_000, 50_200))
    assert shortlist.extra == list(range(50_200 - Shortlist.EXTRA_ROWS, 50_200))
    assert not shortlist.useful
    assert not Shortlist(10_000).useful
