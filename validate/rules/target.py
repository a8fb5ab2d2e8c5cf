"""P, continued: what libllama made of the target in a trial load."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ...formats.target.file import TargetFile
from ..findings import ALL, LLAMA_CPP, OURS, Finding, Rule


@dataclass(frozen=True)
class TrialLoad:
    """The outcome of loading a target and running it once. The runtime fills it in."""

    # What libllama refused it for, or aborted on.
    failure: str | None = None
    missing_layers: tuple[int, ...] = ()
    causal: bool = True
    # The same as `failure`, for an adapter and a head that were tried with it.
    adapter_failure: str | None = None
    head_failure: str | None = None


DAMAGED = Rule(
    "P017",
    "damaged-target",
    "error",
    "libllama refuses the target or aborts on it, whatever the draft. The file is damaged, or was "
    "exported in another program's own layout, as some of Ollama's are.",
    "Download the target again, or use a GGUF that llama.cpp's converter made",
    ALL,
)
UNSUPPORTED = Rule(
    "P019",
    "unsupported-target",
    "warning",
    "The target has an architecture, a tokenizer or a tensor type that the pinned llama.cpp lacks, "
    "or is no decoder. A fork or a later revision may run it.",
    "Use another GGUF of the target, or the engine that this one was made for",
    frozenset({LLAMA_CPP, OURS}),
)
NOT_CAPTURED = Rule(
    "P020",
    "layer-cannot-be-captured",
    "error",
    "The target's graph does not show the output of a layer that the draft reads, as one row for "
    "each token.",
    "Run the target without this draft",
    frozenset({OURS}),
)
NOT_CAUSAL = Rule(
    "P021",
    "target-not-causal",
    "error",
    "The target's tokens attend to later ones. Guesses would then change the logits that verify "
    "them, and so the text.",
    "Run the target without a draft",
    ALL,
)
NOT_TRIED = Rule(
    "P022",
    "target-not-tried",
    "info",
    "Only a trial load shows whether libllama runs the target, whether that is causal, and whether "
    "its layers can be captured. Headers alone do not allow one.",
    "Validate local files, without `--header-only`, in an install that has the runtime",
)

# How libllama, or our loader, says that a file is of a kind that it does not run. An abort is not.
_LACKS = re.compile(
    r"^(?!it aborts).*(unknown (model architecture|pre-tokenizer|tokenizer)|unsupported)"
    r"|^it (is not|has no) "
)


def check(target: TargetFile, trial: TrialLoad | None, role: str = "target") -> Iterator[Finding]:
    """The findings of `trial`, or that there was none. A small model's `role` is `draft`."""
    if target.foreign_types:
        types = ", ".join(map(str, sorted(target.foreign_types)))
        yield UNSUPPORTED.finding(f"libllama does not support the {role}'s tensor type {types}")
    elif trial is None and role != "target":
        yield NOT_TRIED.finding(f"left unchecked: whether libllama loads the {role}")
    elif trial is None:
        unchecked = "whether libllama loads the target, can capture its layers, and finds it causal"
        yield NOT_TRIED.finding(f"left unchecked: {unchecked}")
    elif trial.failure and _LACKS.search(trial.failure):
        yield UNSUPPORTED.finding(f"libllama does not support the {role}: {trial.failure}")
    elif trial.failure:
        yield DAMAGED.finding(f"libllama cannot load the {role}: {trial.failure}")
    else:
        if trial.missing_layers:
            layers = ", ".join(map(str, trial.missing_layers))
            message = f"layer {layers} of this {target.architecture} target cannot be captured"
            yield NOT_CAPTURED.finding(message)
        if not trial.causal and role == "target":
            yield NOT_CAUSAL.finding("the target is not causal, so a draft would change its text")
