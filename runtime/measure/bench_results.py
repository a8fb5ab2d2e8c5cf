"""What `bench` found, and what it comes to."""

from dataclasses import dataclass
from statistics import median

from ..options import Width
from .acceptance import NEXT_TO_NOTHING

# Ratios closer to 1 than this are within the drift of an ordinary machine.
MARGIN = 1.05


@dataclass(frozen=True)
class Setting:
    """One width over all prompts. Speed-ups are over plain decoding; times are a round's mean."""

    width: Width
    tokens_per_second: float
    speedup: float
    speedup_by_prompt: list[float]
    speedup_by_kind: dict[str, float]
    # From the request to the last token, reading the prompt included.
    answer_seconds: float
    answer_speedup: float
    answer_speedup_by_kind: dict[str, float]
    tokens_per_round: float
    # The share of rounds that accept their first guess, their first two, and so on.
    acceptance: list[float]
    rows_per_round: float
    draft_ms: float
    verify_ms: float
    rest_ms: float
    # On how many prompts the tokens were those of plain decoding.
    same_text: int

    @property
    def label(self) -> str:
        """The width as a table shows it."""
        return "plain" if self.width == 1 else str(self.width)

    @property
    def pays(self) -> bool:
        """One long answer, or one hiccup of the machine, must not decide it."""
        return min(self.speedup, median(self.speedup_by_prompt)) >= MARGIN


@dataclass(frozen=True)
class Comparison:
    """Plain decoding first, then the width that the verdict is about, then any others."""

    # None where the chat template has no such option.
    thinking: bool | None
    settings: list[Setting]
    # Of plain decoding on our kernels over that on ggml's. None where ours do not run.
    kernels_speedup: float | None
    # At the server's sampling, and not greedy.
    sampled: bool

    @property
    def mode(self) -> str:
        """`thinking` and `sampled` in words."""
        thinking = {None: "", True: "thinking on", False: "thinking off"}[self.thinking]
        return " and ".join(filter(None, [thinking, "sampling" * self.sampled]))

    @property
    def longest_chain(self) -> Setting:
        """The setting that says most about the draft itself: the widest fixed one, if any."""
        return max(self.settings[1:], key=lambda s: 0 if s.width == "auto" else s.width)


@dataclass(frozen=True)
class Benchmark:
    """What `bench --json` prints."""

    prompts: int
    max_tokens: int
    comparisons: list[Comparison]
    verdict: str

    @property
    def keeps_missing(self) -> bool:
        """Whether next to no guesses were accepted, in every comparison."""
        return all(c.longest_chain.tokens_per_round < 1 + NEXT_TO_NOTHING for c in self.comparisons)


def verdict(comparisons: list[Comparison], proposer: str) -> str:
    """Whether `proposer` pays, in a sentence or two for each comparison."""
    return " ".join(_judge(comparison, proposer) for comparison in comparisons)


def _judge(comparison: Comparison, proposer: str) -> str:
    _, main, *others = comparison.settings
    if main.pays:
        outcome = "pays"
    elif max(main.speedup, median(main.speedup_by_prompt)) <= 1 / MARGIN:
        outcome = "slows decoding down"
    else:
        outcome = "makes no clear difference"
    subject = f"With {comparison.mode}, {proposer}" if comparison.mode else proposer.capitalize()
    text = f"{subject} {outcome}: {main.speedup:.2f} times plain speed at --width {main.width}."
    best = max(others, key=lambda setting: setting.speedup, default=main)
    if best.speedup >= MARGIN * max(main.speedup, 1):
        text += f" --width {best.width} did better, at {best.speedup:.2f}."
    return text
