"""Rules: a draft (and its target) in, findings out."""

from .checks import require_runnable, validate_draft
from .engines import ENGINES, Verdict, verdict
from .findings import Finding
from .report import Report

__all__ = [
    "ENGINES",
    "Finding",
    "Report",
    "Verdict",
    "require_runnable",
    "validate_draft",
    "verdict",
]
