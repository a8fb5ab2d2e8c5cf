"""P: whether an ordinary small model can draft for the target."""

from collections.abc import Iterator
from dataclasses import replace

from ...formats.target.file import TargetFile
from ..findings import BUUN, LLAMA_CPP, OURS, Finding, Rule
from ..memory import format_bytes
from . import pair

SAME_FAMILY = "Use a smaller model of the target's own family"
# ik translates between two vocabularies by way of their text.
_NEED_SAME_TOKENS = frozenset({LLAMA_CPP, BUUN, OURS})

TOO_LARGE = Rule(
    "P024",
    "small-model-too-large",
    "warning",
    "An ordinary model as the draft takes a pass for each guess. With over half as many bytes "
    "as the target, that costs about what the guess can save.",
    SAME_FAMILY + ", or measure it: `dflash-gguf bench --target {target} --draft {draft}`",
)


def check(draft: TargetFile, target: TargetFile) -> Iterator[Finding]:
    """Everything that the two headers show."""
    mismatches = list(pair.check_tokens(draft.vocabulary, target.vocabulary))
    if abs(draft.vocab_size - target.vocab_size) > pair.MOST_PADDING:
        message = f"the draft has {draft.vocab_size} tokens and the target {target.vocab_size}"
        mismatches.insert(0, pair.VOCAB_SIZE.finding(message))
    for finding in mismatches:
        harms = (finding.stops | finding.harms) - _NEED_SAME_TOKENS
        yield replace(finding, fix=SAME_FAMILY, stops=_NEED_SAME_TOKENS, harms=harms)
    if 2 * draft.weight_bytes > target.weight_bytes:
        own, theirs = (format_bytes(file.weight_bytes) for file in (draft, target))
        yield TOO_LARGE.finding(f"the draft's weights take {own}, and the target's {theirs}")
