"""Reading a draft that must have no fault."""

from dflash_gguf.formats.draft.file import read_draft, refusal
from dflash_gguf.formats.gguf.faults import Defect
from dflash_gguf.formats.gguf.header import read_header


def open_draft(path):
    """Refuses a draft unless it has just the tensors that its keys call for."""
    draft = read_draft(read_header(path))
    for fault in draft.faults:
        if fault.defect != Defect.ASSUMED_KEY:
            raise refusal(draft, fault)
    return draft
