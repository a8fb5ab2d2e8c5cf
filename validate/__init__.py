"""Rules: a draft (and its target) in, findings out."""

from .checks import check_draft, require_runnable
from .engines import ENGINES, Verdict, verdict
from .findings import Finding
from .report import Report

__all__ = [
    "ENGINES",
    "Finding",
    "Report",
    "Verdict",
    "check_draft",
    "require_runnable",
    "verdict",
]
