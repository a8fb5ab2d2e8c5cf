"""The catalogue and the feature matrix as text, for `--explain` and for the docs."""

from .engines import ENGINES
from .features import FEATURES
from .findings import OURS, Rule, fill_fix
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


def feature_table() -> str:
    """The table in docs/dialects.md."""
    engines = [engine for engine in ENGINES if engine != OURS]
    rows = [["A draft with", *engines], ["---"] * (len(engines) + 1)]
    for feature in FEATURES:
        cells = {**feature.degraded, **dict.fromkeys(feature.refused, "**refused**")}
        rows.append([feature.name, *(cells.get(engine, "") for engine in engines)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    print(rules_page(), end="")
