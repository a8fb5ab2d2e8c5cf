"""L: what a live run of the pair shows. The runtime makes these findings."""

import shlex
from collections.abc import Iterator

from ...formats.checkpoint.overrides import Overrides
from ...formats.draft.dialects import DIALECTS
from ...formats.draft.file import DraftFile
from ...formats.target.file import TargetFile
from ..engines import verdict
from ..findings import LLAMA_CPP, Finding, Rule
from ..probe_summary import ProbeSummary

_AUDIT = "`dflash-gguf validate {draft} --target {target} --source {source}`"

NO_ACCEPTANCE = Rule(
    "L001",
    "accepts-next-to-nothing",
    "error",
    "On the built-in prompts the target accepts almost none of the draft's guesses, "
    "so drafting only costs time.",
    "Check that this is the target it was trained for, then audit the file: " + _AUDIT,
)
IGNORES_FEATURES = Rule(
    "L002",
    "no-better-than-scrambled",
    "error",
    "The draft does little better than with the target's features scrambled, "
    "so it is not getting the features that it was trained on.",
    "Check that this is the target it was trained for, then audit the file: " + _AUDIT,
)
SLIP = Rule(
    "L003",
    "another-setting-does-better",
    "error",
    "The draft gives the target's tokens a clearly higher likelihood with a known slip undone: "
    "in the captured layers, RoPE's base, dimensions or layout, the anchor's position, causality, "
    "the embedding scale or the mask token.",
    "Rewrite it with the `dflash-gguf convert` command that the finding gives",
)
F16_RANGE = Rule(
    "L004",
    "activations-near-f16-limit",
    "warning",
    "The draft's activations come near 65504, the largest f16. An engine that narrows them "
    "gets NaN and accepts nothing, and no scan of the weights shows it.",
    "Avoid f16 weights, for which engines narrow the activations to f16: "
    "`dflash-gguf convert {source} --target {target} --type q8_0`",
)
BELOW_FLOOR = Rule(
    "L005",
    "below-the-floor",
    "error",
    "On the built-in prompts a round gives fewer tokens than `--min-tokens-per-round` asks for.",
    "Use a larger --type, or audit the file: " + _AUDIT,
)


def check_floor(summary: ProbeSummary, floor: float | None) -> Iterator[Finding]:
    """The floor is the user's own, so missing it says nothing of any engine."""
    if floor is not None and summary.tokens_per_round < floor:
        yield BELOW_FLOOR.finding(
            f"a round gives {summary.tokens_per_round:.3f} tokens, and the floor is {floor:g}"
        )


def repair(draft: DraftFile, target: TargetFile, fixes: Overrides) -> str:
    """The fix for L003: the command that writes `draft` again with `fixes`, in its own dialect."""
    if target.embedding_scale != 1 and draft.spec.embedding_scale == 1:
        # Else the rewrite would take the target's, which the probe did not find better.
        fixes = Overrides(embedding_scale=1.0) | fixes
    flags = fixes.arguments()
    dialect = draft.dialect if DIALECTS[draft.dialect].writable else LLAMA_CPP
    if dialect != LLAMA_CPP:
        flags += ["--dialect", dialect]
    if verdict(dialect, fixes.apply(draft.spec), dialect, target).status == "refused":
        flags.append("--allow-unsupported")
    command = f"dflash-gguf convert {{draft}} --target {{target}} {shlex.join(flags)} -o NEW.gguf"
    return f"Rewrite it: `{command}`"
