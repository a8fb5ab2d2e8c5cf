"""The catalogue: every rule by its code. A code never changes its meaning."""

from collections.abc import Iterable

from ...formats.errors import DFlashError
from ..findings import Rule
from . import contract, engine, file, head, pair, probe, small_model, source, target

GROUPS = {
    "File": (file,),
    "Contract": (contract,),
    "Pair": (pair, target, small_model, head),
    "Engine": (engine,),
    "Source": (source,),
    "Live probe": (probe,),
}


def rules_of(group: str) -> list[Rule]:
    """The rules of one of `GROUPS`, in the order of their codes."""
    values = (value for module in GROUPS[group] for value in vars(module).values())
    return sorted((value for value in values if isinstance(value, Rule)), key=lambda r: r.code)


RULES = {rule.code: rule for group in GROUPS for rule in rules_of(group)}


def find_rules(selectors: str | Iterable[str]) -> list[Rule]:
    """The rules meant by codes, prefixes of codes or names, listed or joined by commas."""
    text = selectors if isinstance(selectors, str) else ",".join(selectors)
    found: list[Rule] = []
    for selector in text.replace(",", " ").split():
        matches = [
            rule
            for rule in RULES.values()
            if rule.code.startswith(selector.upper()) or rule.name == selector
        ]
        if not matches:
            fix = "Give a code such as F001, a prefix such as F, or a rule's name."
            raise DFlashError(selector, "no such rule", fix)
        found += matches
    return found
