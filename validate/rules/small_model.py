"""P: whether an ordinary small model can draft for the target."""

from collections.abc import Iterator

from ...formats.target.file import TargetFile
from ..findings import BUUN, IK, LLAMA_CPP, Finding, Rule
from ..memory import format_bytes
from . import pair

SAME_FAMILY = "Use a smaller model of the target's own family"

TOO_LARGE = Rule(
    "P024",
    "small-model-too-large",
    "warning",
    "An ordinary model as the draft takes a pass for each guess. With over half as many bytes "
    "as the target, that costs about what the guess can save.",
    SAME_FAMILY + ", or measure it: `dflash-gguf bench --target {target} --draft {draft}`",
)
OTHER_VOCABULARY = Rule(
    "P025",
    "small-model-other-vocabulary",
    "info",
    "The small model's tokens are not the target's. dflash-gguf and ik then draft through text, "
    "which hits less often than with the same tokens. llama.cpp and buun refuse the pair.",
    SAME_FAMILY + " if there is one",
    stops=frozenset({LLAMA_CPP, BUUN}),
    harms=frozenset({IK}),
)


def mismatches(draft: TargetFile, target: TargetFile) -> list[str]:
    """How their vocabularies differ, beyond padding."""
    found = [finding.message for finding in pair.check_tokens(draft.vocabulary, target.vocabulary)]
    if abs(draft.vocab_size - target.vocab_size) > pair.MOST_PADDING:
        found.insert(
            0, f"the draft has {draft.vocab_size} tokens and the target {target.vocab_size}"
        )
    return found


def check(draft: TargetFile, target: TargetFile) -> Iterator[Finding]:
    """Everything that the two headers show."""
    if found := mismatches(draft, target):
        yield OTHER_VOCABULARY.finding(found[0])
    if 2 * draft.weight_bytes > target.weight_bytes:
        own, theirs = (format_bytes(file.weight_bytes) for file in (draft, target))
        yield TOO_LARGE.finding(f"the draft's weights take {own}, and the target's {theirs}")
