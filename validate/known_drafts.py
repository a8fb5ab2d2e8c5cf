"""The drafts that are known for a target, and the one that `--draft auto` takes."""

import re
from dataclasses import dataclass
from typing import Literal

from ..formats.hub.resolve import head_beside
from ..formats.target.file import TargetFile
from ..formats.target.head import declared_head
from ..formats.target.memory import bytes_of_one_row

_Z_LAB = "the README of github.com/z-lab/dflash"
_Z_LAB_2 = "the README of the dflash 0.1.0 package"
_LLAMA_CPP = "llama.cpp's docs/speculative.md"
_PRESETS = "llama.cpp's --fim-qwen-7b-spec and --fim-qwen-14b-spec"
_VLLM = "vLLM's page on draft models"
_OURS = "our docs/performance.md"


@dataclass(frozen=True)
class KnownDraft:
    """`id` is what `--draft` takes, and `source` is who pairs it with the model `made_for`."""

    made_for: str
    id: str
    kind: Literal["DFlash", "DSpark", "head", "small model"]
    source: str


_NAMED_AFTER_THEIR_TARGET = """
    Qwen3.5-4B Qwen3.5-9B Qwen3.5-27B Qwen3.5-35B-A3B Qwen3.5-122B-A10B Qwen3.6-27B Qwen3.6-35B-A3B
    Qwen3-Coder-Next Qwen3-Coder-30B-A3B gpt-oss-20b gpt-oss-120b Kimi-K2.5
""".split()  # noqa: SIM905
_LLAMA = "Llama-3.1-8B-Instruct"
# Published drafts come before siblings.
KNOWN = (
    *(KnownDraft(n, f"z-lab/{n}-DFlash", "DFlash", _Z_LAB) for n in _NAMED_AFTER_THEIR_TARGET),
    KnownDraft("Qwen3-4B", "z-lab/Qwen3-4B-DFlash-b16", "DFlash", _Z_LAB),
    KnownDraft("Qwen3-8B", "z-lab/Qwen3-8B-DFlash-b16", "DFlash", _Z_LAB),
    KnownDraft(_LLAMA, "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat", "DFlash", _Z_LAB),
    KnownDraft("Qwen3.8-27B", "z-lab/Qwen3.8-27B-DFlash2", "DFlash", _Z_LAB_2),
    KnownDraft("Muse-Glimmer-30B", "z-lab/Muse-Glimmer-30B-DFlash2", "DFlash", _Z_LAB_2),
    KnownDraft("Qwen3-4B", "deepseek-ai/dspark_qwen3_4b_block7", "DSpark", _LLAMA_CPP),
    KnownDraft("gemma-4-31B-it", "RedHatAI/gemma-4-31B-it-speculator.dspark", "DSpark", _LLAMA_CPP),
    KnownDraft("Qwen3-4B", "Qwen/Qwen3-0.6B", "small model", _VLLM),
    KnownDraft("Qwen3-8B", "Qwen/Qwen3-0.6B", "small model", _VLLM),
    KnownDraft(
        "Qwen2.5-Coder-7B", "ggml-org/Qwen2.5-Coder-0.5B-Q8_0-GGUF", "small model", _PRESETS
    ),
    KnownDraft(
        "Qwen2.5-Coder-14B", "ggml-org/Qwen2.5-Coder-0.5B-Q8_0-GGUF", "small model", _PRESETS
    ),
    KnownDraft("SmolLM2-1.7B", "HuggingFaceTB/SmolLM2-135M-Instruct", "small model", _OURS),
)
GENERAL = KnownDraft("any large model", "HuggingFaceTB/SmolLM2-135M-Instruct", "small model", _OURS)
# The least that a target's pass must read for that one to pay: ten times what its own pass does.
LARGE_BYTES = 10**9


def known_drafts(*names: str) -> list[KnownDraft]:
    """Those whose target's name is part of one of `names`. Sizes would not tell."""
    return [k for k in KNOWN if any(_words(k.made_for) in _words(name) for name in names)]


def drafts_for(target: TargetFile) -> list[KnownDraft]:
    """The best first: a head that came with it, then those known by its name or its file's."""
    name, heads = target.path.as_posix(), []
    if (inside := declared_head(target)) and not inside.obstacle:
        heads.append(KnownDraft("this model", name, "head", "its own file"))
    elif not target.header.local and (beside := head_beside(name)):
        heads.append(KnownDraft("this model", beside, "head", "its repository"))
    return [*heads, *known_drafts(target.name or "", target.path.stem)]


def drafts_to_try(target: TargetFile) -> list[KnownDraft]:
    """Those, and then the general one unless the target is too small to gain from it."""
    known = drafts_for(target)
    is_large = bytes_of_one_row(target) >= LARGE_BYTES
    return [*known, GENERAL] if is_large and all(k.id != GENERAL.id for k in known) else known


def _words(name: str) -> str:
    """Converters write Qwen3.5-4B as "Qwen3.5 4B", and quantisers add words at either end."""
    return f" {' '.join(re.split(r'[^a-z0-9]+', name.lower()))} "
