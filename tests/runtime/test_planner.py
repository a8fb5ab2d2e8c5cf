"""`--width auto` on a simulated machine, with a scripted draft: nothing here is timed."""

import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest

from dflash_gguf.runtime.batch import Outcome, Verdict
from dflash_gguf.runtime.planning.calibration import DRAFT_FIRST, LOOKUP, Calibration
from dflash_gguf.runtime.planning.costs import PassCosts
from dflash_gguf.runtime.planning.gate import Gate
from dflash_gguf.runtime.planning.planner import Planner
from dflash_gguf.runtime.planning.rows import PassLimits
from dflash_gguf.runtime.planning.search import Sources, grow, grow_level
from dflash_gguf.runtime.proposers.dflash.block_size import BlockSize
from dflash_gguf.runtime.proposers.lookup import Lookup
from dflash_gguf.runtime.proposers.matcher import Matcher
from dflash_gguf.runtime.proposers.protocol import Proposal
from dflash_gguf.runtime.target.slot import shared_prefix
from support.engines import scheduler_of
from support.scripts import DENSE

NOVEL = list(range(1000, 3000))


class Text:
    """As much of a sequence as the planner reads. It is going to say `truth`."""

    width, uses_draft, free_cells = "auto", True, 1000
    guide, scoring, sampled = None, False, False

    def __init__(self, truth, cached=7, known=8):
        self.truth, self.tokens = truth, truth[:known]
        self.slot = SimpleNamespace(tokens=truth[:cached], save_at=[])

    @property
    def room(self):
        return len(self.truth) - len(self.tokens)

    @property
    def cached(self):
        return len(self.slot.tokens)

    @property
    def decoding(self):
        return len(self.slot.tokens) == len(self.tokens) - 1


class Simulation:
    """A pass costs 1 and `slope` for each row past the `free` ones; a block costs 0.02 a slot."""

    def __init__(self, slope, free=1, parallel=1):
        self.slope, self.free, self.rng = slope, free, random.Random(0)
        self.planner = Planner(PassLimits(256, 64, 15, equal_lengths=False), parallel, DENSE)
        self.block_size = BlockSize(16)
        self.rows, self.blocks = [], []

    def speed(self, truth, right, depth=16, callers=1):
        """Tokens a unit of time, when a slot before `depth` is right with probability `right`."""
        texts, spent = [Text(truth) for _ in range(callers)], 0.0
        while running := [text for text in texts if text.room]:
            plan = self.planner.begin(running, Lookup(), has_draft=right is not None)
            drafted = self.propose(plan, right, depth) if plan.to_draft else Proposal()
            batch = self.planner.allocate(plan, drafted)
            self.rows.append(sum(len(entry.segment.tokens) for entry in batch))
            cost = 1 + self.slope * max(self.rows[-1] - self.free, 0)
            spent += cost + drafted.seconds
            seconds = cost * self.rng.lognormvariate(0, 0.03)
            self.planner.observe(plan, batch, Outcome(list(map(self.verify, batch)), seconds))
        return callers * (len(truth) - 8) / spent

    def propose(self, plan, right, depth):
        width, blocks = self.block_size.choose(plan.budget), {}
        self.blocks.append(width)
        for text in plan.to_draft:
            ahead = enumerate(text.truth[len(text.tokens) :][: width - 1])
            blocks[text] = [
                [(t if i < depth and self.rng.random() < right else 1, 0.8)] for i, t in ahead
            ]
        seconds = 0.02 * width * len(blocks)
        self.block_size.record(width, blocks, seconds, plan.budget)
        return Proposal({text: by_depth(block) for text, block in blocks.items()}, seconds)

    @staticmethod
    def verify(entry):
        text, guesses = entry.sequence, entry.segment.tokens[1:]
        ahead = text.truth[len(text.tokens) :]
        kept = 1 + shared_prefix(guesses, ahead)
        text.tokens = text.tokens + ahead[:kept]
        text.slot.tokens = text.tokens[:-1]
        return Verdict(kept, ahead[:kept], kept - 1)


def by_depth(block):
    return lambda path: block[len(path)] if len(path) < len(block) else []


@pytest.mark.parametrize("slope", [0.02, 0.15, 0.5])
def test_auto_is_close_to_the_best_fixed_width(slope):
    def fixed(width):
        return sum(0.8**i for i in range(width)) / (1 + slope * (width - 1) + 0.02 * width)

    assert Simulation(slope).speed(NOVEL, right=0.8) > 0.88 * max(map(fixed, range(2, 17)))


def test_a_confidently_wrong_draft_costs_little_and_is_used_again_once_it_is_right():
    simulation = Simulation(0.1)
    assert simulation.speed(NOVEL[:265], right=0) > 0.97
    assert len(simulation.blocks) < len(simulation.rows) / 5
    assert simulation.speed(NOVEL, right=0.9) > 2


def test_rows_that_cost_a_whole_pass_each_are_not_verified():
    simulation = Simulation(1.0)
    assert simulation.speed(NOVEL, right=0.8) > 0.95
    assert Counter(simulation.rows[-500:])[1] > 450


def test_the_block_stays_short_when_its_tail_is_never_right():
    simulation = Simulation(0.1)
    simulation.speed(NOVEL, right=1, depth=2)
    assert Counter(simulation.blocks[-100:]).most_common(1)[0][0] == 4


@pytest.mark.parametrize("right", [0, None])
def test_repeated_text_is_copied_without_the_draft(right):
    assert Simulation(0.05).speed(NOVEL[:40] * 20, right) > 4


def test_drafting_fades_as_callers_arrive():
    gains = []
    for callers in (1, 2, 4, 8):
        without, with_draft = (
            Simulation(0.25, free=4, parallel=callers).speed(NOVEL[:400], right, callers=callers)
            for right in (None, 0.8)
        )
        gains.append(with_draft / without)
    assert gains[0] > 2.3 and gains[1] > 1.3
    assert min(gains) > 0.97


@pytest.mark.parametrize("equal_lengths", [False, True])
def test_a_long_prompt_does_not_stall_the_others(equal_lengths):
    planner = Planner(PassLimits(256, 256, 15, equal_lengths), 2, DENSE)
    answering, reading = Text(NOVEL), Text(NOVEL, cached=0, known=1000)

    def rows(running):
        batch = planner.allocate(planner.begin(running, Lookup(), False), Proposal())
        return {entry.sequence: len(entry.segment.tokens) for entry in batch}

    assert rows([reading]) == {reading: 256}
    passes = [rows([answering, reading]) for _ in range(2)]
    both = {answering: 1, reading: 40}
    assert passes == ([{answering: 1}, {reading: 40}] if equal_lengths else [both, both])


def sources(block, text=(1, 2), guesses=15):
    sequence = Text(list(text), known=len(text))
    return Sources(
        Lookup().propose([sequence], None).guesses[sequence], by_depth(block), guesses, None
    )


def test_a_chain_takes_the_likeliest_guesses_that_pay():
    block = [[(10, 0.6), (11, 0.3)], [(20, 0.9), (21, 0.05)], [(30, 0.3)]]
    (chain,) = grow([sources(block)], [0.2 * rows for rows in range(16)])
    assert chain.guesses == [10, 20]
    assert chain.expected_tokens == pytest.approx(1 + 0.6 + 0.54)


@pytest.mark.parametrize(("probabilities", "guess"), [((0.4, 0.3), 6), ((0.99, 0.005), 10)])
def test_a_match_overrules_only_a_draft_that_is_unsure(probabilities, guess):
    block = [list(zip((10, 6), probabilities, strict=True))]
    (chain,) = grow([sources(block, [*range(9), *range(6)])], [0, 0])
    assert chain.guesses == [guess]


def test_the_free_rows_go_to_the_sequence_with_the_likelier_guesses():
    both = [sources([[(10, 0.5)], [(20, 0.5)]]), sources([[(10, 0.9)]] * 5)]
    prices = [0, 0, 0, 0, 1.5, 3, 4.5]
    assert [len(chain.guesses) for chain in grow(both, prices)] == [0, 3]
    assert [len(chain.guesses) for chain in grow_level(both, prices)] == [1, 1]


@pytest.mark.parametrize("search", [grow, grow_level])
def test_any_chains_keep_their_limits(search):
    rng = random.Random(0)

    def some_sources():
        slots = range(rng.randint(0, 7))
        block = [[(t, rng.random() / 3) for t in rng.sample(range(6), 3)] for _ in slots]
        return sources(block, rng.choices(range(6), k=rng.randint(1, 30)), rng.randint(0, 9))

    for _ in range(300):
        several = [some_sources() for _ in range(rng.randint(1, 4))]
        prices = [0.03 * rows for rows in range(rng.randint(1, 17))]
        chains = search(several, prices)
        assert sum(len(chain.guesses) for chain in chains) < len(prices)
        for limits, chain in zip(several, chains, strict=True):
            assert len(chain.candidates) - 1 == len(chain.guesses) <= limits.max_guesses
            assert chain.path_probabilities == sorted(chain.path_probabilities, reverse=True)


@pytest.mark.parametrize(
    ("text", "guess"),
    [
        ([9, 1, 2, 3, 4, 50, 3, 4, 60, 9, 1, 2, 3, 4], [50]),
        ([4, 50, 7, 4, 60, 8, 4], [60]),
        ([1, 2, 3, 4, 50, 60, 1, 2, 3, 4, 51], [60]),
        ([1, 2, 3], []),
        ([1], []),
    ],
    ids=["the longer match", "the later match", "after a changed token", "nothing", "one token"],
)
def test_what_the_lookup_guesses(text, guess):
    assert [token for token, _ in sources([], text).lookup(())] == guess


def test_the_matcher_gives_the_same_however_the_text_arrives():
    text, stepwise = random.Random(0).choices(range(5), k=200), Matcher()
    for end in (1, 2, 50, 51, 58, 190, 200):
        scores = stepwise.scores(text[:end])
        assert scores == pytest.approx(Matcher().scores(text[:end]), abs=0.01)


def test_calibration_learns_each_kind_apart():
    calibration = Calibration()
    for turn in range(400):
        calibration.record(DRAFT_FIRST, 0.8, turn % 4 == 0)
    assert calibration.chance(DRAFT_FIRST, 0.8) == pytest.approx(0.25, abs=0.03)
    assert calibration.chance(LOOKUP, 0.8) == pytest.approx(0.8)


def test_greedy_and_sampled_texts_are_learnt_apart():
    simulation = Simulation(0.1)
    with mock.patch.multiple(Text, sampled=True, noise=None, create=True):
        simulation.speed(NOVEL[:200], right=0)
    assert simulation.speed(NOVEL[:40], right=0.9) > 2


def test_the_noise_of_the_draw_decides_between_close_guesses():
    block = [[(10, 0.4), (11, 0.3)]]
    for added, guess in (([0, 0], 10), ([0, 1], 11)):
        noisy = replace(sources(block), noise=lambda *_, added=added: added)
        assert grow([noisy], [0, 0])[0].guesses == [guess]


def test_a_gate_stays_open_for_a_draft_that_often_loses_a_little():
    gate, rng, closed = Gate(), random.Random(0), 0
    for _ in range(2000):
        if gate.is_open(1):
            gate.record(0.9 if rng.random() < 0.35 else -0.15, 1)
        else:
            closed += 1
            gate.skip()
    assert closed < 20


def test_the_first_prompt_tells_what_wide_passes_will_cost():
    costs = PassCosts(16, DENSE)
    costs.record(1, 0.05)
    costs.record_prompt(100, 100 * 0.05 * 0.28)
    assert [costs.of(rows) for rows in (2, 4, 8)] == pytest.approx([1.04, 1.32, 2.44], abs=0.01)


def test_rows_are_dear_while_other_callers_read_their_prompts():
    def drafts(waiting):
        planner = Planner(PassLimits(256, 256, 15, equal_lengths=False), 8, DENSE)
        planner.start_from(0.05)
        planner.costs.record_prompt(100, 100 * 0.05 * 0.28)
        readers = [Text(NOVEL, cached=0, known=1000) for _ in range(waiting)]
        return bool(planner.begin([Text(NOVEL), *readers], Lookup(), True).to_draft)

    assert (drafts(0), drafts(3)) == (True, False)


def test_a_count_that_stalled_at_first_is_tried_again():
    costs = PassCosts(16, DENSE)
    for rows, seconds in [(1, 1), (2, 1.5), (2, 1.5), (2, 1.5), *[(1, 1), (3, 1.1)] * 20]:
        costs.record(rows, seconds)
    assert [costs.of(2), costs.of(3)] == pytest.approx([1.05, 1.1], abs=0.04)


def test_costs_keep_their_shape_while_the_machine_drifts():
    costs, rng, last = PassCosts(16, DENSE), random.Random(0), 0
    for turn in range(600):
        rows = rng.choice([1, 2, 4, 8, last or 1])
        seconds = (0.8 + 0.2 * rows) * 2 ** (turn / 300) * (1.1 if rows != last else 1)
        costs.record(rows, seconds * (10 if turn % 97 == 50 else 1), rebuilt=rows != last)
        last = rows
    assert [costs.of(rows) for rows in (1, 4, 8)] == pytest.approx([1, 1.6, 2.4], rel=0.08)
    assert (costs.one_row, 1 + costs.rebuild) == pytest.approx((4, 1.1), rel=0.07)


def test_rows_of_a_mixture_start_out_dearer(open_engine):
    dense, mixture = (
        scheduler_of(open_engine(architecture, None)).planner.costs
        for architecture in ("qwen3", "qwen3moe")
    )
    assert dense.of(4) == pytest.approx(1.12, abs=0.01)
    # Two of four experts are 60% of what one row reads, and four rows wake 3.75 by chance.
    assert mixture.of(4) == pytest.approx(1.12 + 0.5 * 0.6 * 0.875, abs=0.01)
