"""The catalogue of rules as text, for `--explain` and for the docs."""

from .findings import Rule, fill_fix
from .rules import GROUPS, rules_of


def explain(rule: Rule) -> str:
    """One rule, in Markdown that also reads well in a terminal."""
    title = f"{rule.code} {rule.name} ({rule.severity})"
    return f"{title}\n\n{rule.explanation}\n\nFix: {fill_fix(rule.fix, {})}."


def rules_page() -> str:
    """docs/rules.md."""
    parts = [
        "# Rules",
        "What [`dflash-gguf validate`](validating.md) checks. `--explain CODE` prints one entry.\n"
        "This page is generated: `python -m dflash_gguf.validate.manual > docs/rules.md`.",
    ]
    for group in GROUPS:
        parts += [f"## {group}", *(f"### {explain(rule)}" for rule in rules_of(group))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(rules_page(), end="")
