"""Sharing the rows of each pass, for the most tokens a second over all callers."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import fmean
from weakref import WeakKeyDictionary

from ...formats.target.memory import ExpertUse
from ...validate.memory import AUTO_ROWS
from ..averages import Average
from ..batch import Batch, Outcome
from ..proposers.protocol import FREE, DraftBudget, Guesses, Proposal, Proposer
from ..sequence import Sequence
from .calibration import Calibration
from .candidates import Sources
from .costs import PassCosts
from .gate import Gate, Gates
from .rows import PassLimits, fixed_chain, prompt_entries, verify_entries
from .search import Chain, expected_knowing, grow, grow_level

# A round without guesses is timed now and then, or its cost would go stale and make rows look free.
# That may lose this share of the speed, and is done no more often than this.
_PLAIN_SHARE = 0.004
_PLAIN_EVERY = 16
# The lookup counts as copying when it expects this many tokens.
_COPYING = 3.0
# While others are decoding, a prompt chunk may take as long as this many plain passes.
_LONGEST_STALL = 8
_LEAST_CHUNK = 16
# In tokens. Among several callers, no draft repays rows that are dearer than this.
_DEAREST_ROW = 0.6
# The draft may spend on reading a text what it usually wins in this many rounds.
_ROUNDS_TO_REPAY = 12


@dataclass
class Plan:
    """One round as it takes shape. Prices are in tokens that the time could have made."""

    prompts: Batch
    decoding: list[Sequence]
    # The rows of each sequence of fixed width. The others are `auto`.
    widths: dict[Sequence, int]
    # What n guesses for the `auto` sequences cost.
    prices: list[float]
    budget: DraftBudget
    # For the `auto` sequences, without the draft.
    sources: dict[Sequence, Sources]
    # The lookup's guesses. Those of a fixed width get them only if there is no draft.
    copied: dict[Sequence, Guesses]
    chains: dict[Sequence, Chain] = field(default_factory=dict)
    to_draft: list[Sequence] = field(default_factory=list)
    # The gate that let each `auto` sequence through to the draft.
    gates: dict[Sequence, Gate] = field(default_factory=dict)
    draft_seconds: float = 0.0


class Throughput:
    """Running means of a round's expected tokens, of its cost, and of what drafting wins a text."""

    def __init__(self) -> None:
        self.tokens, self.cost = Average(0.0, weight=0.05), Average(0.0, weight=0.05)
        self.draft_gain = Average(0.5, weight=0.03)


class Experience:
    """What has been learnt of guesses for greedy text, or for sampled text."""

    def __init__(self) -> None:
        self.calibration = Calibration()
        # Those of the text that drafted last, which a new text starts from.
        self.gates = Gates(Gate(), Gate())


class Planner:
    """Maximises each round's expected tokens less the tokens that its time is worth.

    It holds what an engine has learnt of its machine and its proposers.
    """

    def __init__(self, limits: PassLimits, parallel: int, experts: ExpertUse) -> None:
        self.limits = limits
        self.costs = PassCosts(AUTO_ROWS + 2 * (parallel - 1), experts)
        # By whether the text is sampled.
        self._experience = [Experience(), Experience()]
        # By the number of sequences that decode together.
        self._throughput: defaultdict[int, Throughput] = defaultdict(Throughput)
        self._gates: WeakKeyDictionary[Sequence, Gates] = WeakKeyDictionary()
        # Chains start short, and each accepted guess allows one more.
        self._max_guesses = 3
        self._last_shape = (0, 0)  # rows, and sequences
        self._read_prompt_last = False
        # The rows that later prompts have got since the earliest one had its turn.
        self._rows_ahead = 0
        self._since_plain = math.inf

    def start_from(self, seconds: float) -> None:
        """Take the time of a pass of one row, so that the first round can guess."""
        self.costs.record(1, seconds)
        self._since_plain = 0

    def begin(self, running: list[Sequence], lookup: Proposer, has_draft: bool) -> Plan:
        """Fix the prompt chunks, plan with the lookup alone, and say for whom to run the draft."""
        prompts, decoding = self._split(running)
        rows = sum(len(entry.segment.tokens) for entry in prompts)
        room = (self.limits.chunk if prompts else self.limits.outputs) - rows
        widths = {
            sequence: min(sequence.width, sequence.room + 1, room // len(decoding))
            for sequence in decoding
            if sequence.width != "auto"
        }
        auto = [sequence for sequence in decoding if sequence not in widths]
        taken = len(auto) + sum(widths.values())
        fixed = [sequence for sequence, width in widths.items() if width > 1]
        copied = lookup.propose(auto if has_draft else auto + fixed, FREE).guesses
        sources = {sequence: self._sources(sequence, copied[sequence]) for sequence in auto}
        free = room - taken if auto else 0
        prices, budget = self._price(len(decoding), len(running), rows + taken, free)
        plan = Plan(
            prompts, decoding, widths, prices, replace(budget, judges=sources), sources, copied
        )
        plan.chains = self._grow(plan, {})
        if has_draft:
            plan.gates = self._open_gates(plan, len(running))
            plan.to_draft = [
                s for s in decoding if s in plan.gates or (s in fixed and s.uses_draft)
            ]
        return plan

    def allocate(self, plan: Plan, drafted: Proposal) -> Batch:
        """The pass to run, now that the draft has guessed."""
        if gates := {s: gate for s, gate in plan.gates.items() if s in drafted.guesses}:
            undrafted, plan.draft_seconds = plan.chains, drafted.seconds
            plan.chains = self._grow(plan, drafted.guesses)
            self._credit(plan, gates, undrafted)
        rows: dict[Sequence, list[int]] = {}
        for sequence in plan.decoding:
            if sequence in plan.chains:
                rows[sequence] = [sequence.tokens[-1], *plan.chains[sequence].guesses]
            else:
                guesses = drafted.guesses.get(sequence) or plan.copied.get(sequence)
                rows[sequence] = fixed_chain(sequence, guesses, plan.widths[sequence])
        return verify_entries(rows, self.limits) + plan.prompts

    def observe(self, plan: Plan, batch: Batch, outcome: Outcome) -> None:
        """Learn from a pass's time, and from which guesses were right."""
        rows = sum(len(entry.segment.tokens) for entry in batch)
        shape = rows, len(batch)
        rebuilt, self._last_shape = shape != self._last_shape, shape
        for entry, verdict in zip(batch, outcome.verdicts, strict=True):
            if chain := plan.chains.get(entry.sequence):
                calibration = plan.sources[entry.sequence].calibration
                for candidates, token in zip(chain.candidates, verdict.tokens, strict=False):
                    for guess, kind, probability in candidates:
                        calibration.record(kind, probability, guess == token)
                self._max_guesses = min(self._max_guesses + verdict.guessed, self.costs.max_rows)
        if plan.prompts:
            self.costs.record_prompt(rows, outcome.seconds)
            return
        self.costs.record(rows, outcome.seconds, rebuilt)
        guessed = any(chain.guesses for chain in plan.chains.values())
        self._since_plain = self._since_plain + 1 if guessed else 0
        if not plan.widths:
            throughput = self._throughput[len(batch)]
            throughput.tokens.record(sum(chain.expected_tokens for chain in plan.chains.values()))
            throughput.cost.record(self.costs.of(rows) + plan.draft_seconds / self.costs.one_row)

    def _split(self, running: list[Sequence]) -> tuple[Batch, list[Sequence]]:
        """This pass's prompt chunks, and the sequences that decode in it."""
        decoding = [sequence for sequence in running if sequence.decoding]
        reading = [sequence for sequence in running if sequence not in decoding]
        rows = self.limits.chunk
        if any(sequence.scoring for sequence in reading):
            rows = min(rows, self.limits.outputs)
        if decoding:
            unobtrusive = max(int(_LONGEST_STALL / self.costs.prompt_row), _LEAST_CHUNK)
            rows = min(rows - len(decoding), unobtrusive)
        if self.limits.equal_lengths and reading:
            # Prompts and answers take turns.
            self._read_prompt_last = not (decoding and self._read_prompt_last)
            if not self._read_prompt_last:
                return [], decoding
            return self._prompt_chunks(reading, rows, 1), []
        return self._prompt_chunks(reading, rows, len(reading)), decoding

    def _prompt_chunks(self, reading: list[Sequence], rows: int, most: int) -> Batch:
        """Prompts with least left go first, until they are a whole pass ahead of the earliest."""
        if self._rows_ahead >= rows:
            self._rows_ahead = 0
            return prompt_entries(reading[:most], rows)
        order = sorted(reading, key=lambda sequence: len(sequence.tokens) - sequence.cached)
        chunks = prompt_entries(order[:most], rows)
        self._rows_ahead += sum(
            len(c.segment.tokens) for c in chunks if c.sequence is not reading[0]
        )
        return chunks

    def _price(
        self, callers: int, running: int, rows: int, free: int
    ) -> tuple[list[float], DraftBudget]:
        """The prices of guesses on top of `rows` rows, of which `free` would fit.

        `callers` decode in this pass. Its time is also that of the other `running` sequences.
        """
        costs, learnt = self.costs, self._throughput[callers]
        # The tokens that a pass of one row is worth: never fewer than plain decoding makes.
        rate = plain_rate = running / costs.of(running)
        if learnt.cost.value:
            rate = max(rate, learnt.tokens.value / learnt.cost.value)
        plain = self._since_plain > max((1 - plain_rate / rate) / _PLAIN_SHARE, _PLAIN_EVERY)
        allowed = max(self._max_guesses, callers)
        count = 0 if plain else min(free, allowed, costs.max_rows - callers)
        totals = [rate * costs.of(rows + guesses) for guesses in range(count + 1)]
        steps = [after - before for before, after in pairwise(totals)]
        budget = DraftBudget(
            rate / costs.one_row, steps, {}, _ROUNDS_TO_REPAY * learnt.draft_gain.value
        )
        prices = [
            total - totals[0] + (rate * costs.rebuild if size != self._last_shape[0] else 0)
            for size, total in enumerate(totals, rows)
        ]
        return prices, budget

    def _sources(self, sequence: Sequence, copied: Guesses) -> Sources:
        most = min(self.limits.guesses, sequence.room - 1)
        calibration = self._experience[sequence.sampled].calibration
        noise = sequence.noise if sequence.sampled else None
        return Sources(copied, None, most, sequence.guide, calibration, noise)

    def _grow(self, plan: Plan, drafted: dict[Sequence, Guesses]) -> dict[Sequence, Chain]:
        sources = [
            replace(own, draft=drafted[s]) if s in drafted else own
            for s, own in plan.sources.items()
        ]
        search = grow_level if self.limits.equal_lengths and len(sources) > 1 else grow
        return dict(zip(plan.sources, search(sources, plan.prices), strict=True))

    def _open_gates(self, plan: Plan, running: int) -> dict[Sequence, Gate]:
        """The `auto` sequences for which the draft may pay in this round."""
        callers, steps = len(plan.decoding), plan.budget.rows
        if not (steps and plan.chains) or (running > 1 and fmean(steps[:callers]) > _DEAREST_ROW):
            return {}
        opened = {}
        for sequence, chain in plan.chains.items():
            if not sequence.uses_draft or sequence.room < 2:
                continue
            experience = self._experience[sequence.sampled]
            if sequence not in self._gates:
                self._gates[sequence] = experience.gates.for_new_text()
            gates = self._gates[sequence]
            gate = gates.copying if chain.expected_tokens > _COPYING else gates.novel
            if gate.is_open(callers):
                opened[sequence], experience.gates = gate, gates
            else:
                gate.skip()
        return opened

    def _credit(
        self, plan: Plan, gates: dict[Sequence, Gate], undrafted: dict[Sequence, Chain]
    ) -> None:
        """Tell each gate what drafting won its sequence, less its share of rows and time."""
        before = sum(len(chain.guesses) for chain in undrafted.values())
        after = sum(len(chain.guesses) for chain in plan.chains.values())
        row_price = (plan.prices[after] - plan.prices[before]) / (after - before or 1)
        draft_price = plan.budget.second * plan.draft_seconds / len(gates)
        for sequence, gate in gates.items():
            old, new = undrafted[sequence], plan.chains[sequence]
            won = new.expected_tokens - expected_knowing(
                old, new, plan.sources[sequence].calibration
            )
            paid = row_price * (len(new.guesses) - len(old.guesses)) + draft_price
            gate.record(won - paid, len(plan.decoding))
            self._throughput[len(plan.decoding)].draft_gain.record(won - paid)
