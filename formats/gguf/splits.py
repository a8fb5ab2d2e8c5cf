"""How the parts of a split GGUF are named."""

import re

from .. import limits

_SPLIT = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})\.gguf", re.DOTALL)


def split_names(name: str) -> list[str]:
    """All the parts, first to last, if `name` reads as one of them. Otherwise none."""
    match = _SPLIT.fullmatch(name)
    if not match or int(match[2]) > limits.SPLITS:
        return []
    return [f"{match[1]}-{part + 1:05}-of-{match[2]}.gguf" for part in range(int(match[2]))]
