"""The examples in the project's Markdown pages."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def examples(page, language="python"):
    """Each fenced block of `language` in `page`, a path from the root, as (first line, text)."""
    text = (ROOT / page).read_text()
    fence = re.compile(rf"^( *)```{re.escape(language)}\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
    return [
        (text.count("\n", 0, match.start(2)) + 1, textwrap.dedent(match[2]))
        for match in fence.finditer(text)
    ]


def run_python(page):
    """Run a page's Python examples in order, as one program, and return its variables."""
    variables = {"__name__": "__main__"}
    for line, code in examples(page):
        # The padding makes a traceback point at the page's own lines.
        exec(compile("\n" * (line - 1) + code, str(ROOT / page), "exec"), variables)
    return variables
