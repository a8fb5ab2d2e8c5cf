"""A draft's settings as plain values, for `inspect`."""

from collections import Counter
from dataclasses import asdict
from math import prod
from typing import Any

from ..formats.draft_file import read_draft, refusal
from ..formats.errors import StrPath
from ..formats.remote import header_reader
from .rules.pair import io_mode


def summarise(name: StrPath) -> dict[str, Any]:
    """What the header of the draft `name` says. Layer ids are 0-based layer outputs."""
    draft = read_draft(header_reader(name)(name))
    if not draft.sized:
        raise refusal(draft, draft.faults[0])
    spec, tensors = draft.spec, draft.header.tensors.values()
    return {
        "dialect": draft.dialect,
        "variant": spec.variant,
        **asdict(spec),
        "rope_theta": spec.rope.theta,
        "io_mode": io_mode(draft, None),
        "parameters": sum(prod(tensor.shape) for tensor in tensors),
        "file_size": draft.header.file_size,
        "tensor_types": dict(Counter(tensor.type.name for tensor in tensors)),
        "provenance": asdict(draft.provenance),
        "faults": [fault.message for fault in draft.faults],
    }
