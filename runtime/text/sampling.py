"""How the server samples when a request does not say."""

from typing import Any

from ...formats.errors import DFlashError, warn
from ..options import MAX_SEED, SamplingParams
from ..target.model import LanguageModel

# llama-server's, so that a file samples alike in both.
_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}


def default_sampling(target: LanguageModel) -> dict[str, Any]:
    """What the GGUF advises goes before the usual values."""
    options: dict[str, Any] = _SAMPLING.copy()
    for name, value in target.file.sampling.items():
        try:
            usable = in_range({name: value}, target.size)
            SamplingParams(**usable)
            options |= usable
        except DFlashError as error:
            warn(f"{target.file.path}: its default {name} is not used, since {error.cause}")
    return options


def in_range(options: dict[str, Any], context: int) -> dict[str, Any]:
    """Other servers' -1 in our terms, and a seed of any size."""
    meanings = {"top_k": 0, "penalty_window": context}
    unlimited = dict.fromkeys(["seed", "max_tokens", "reasoning_budget"])
    options = options | {n: x for n, x in (meanings | unlimited).items() if options.get(n) == -1}
    if (seed := options.get("seed")) is not None:
        # The first is -1 too, as llama-server reports it.
        options["seed"] = None if seed == MAX_SEED + 1 else seed % (MAX_SEED + 1)
    return options
