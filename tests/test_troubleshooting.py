"""The messages that the troubleshooting page quotes are those of the source."""

import re

from support.docs import ROOT

PACKAGES = ("cli", "convert", "cython_ext", "formats", "runtime", "server", "train", "validate")


def test_every_quoted_message_is_in_the_source():
    page = (ROOT / "docs" / "troubleshooting.md").read_text()
    cells = re.findall(r"^\| (`.*?) \|", page, re.MULTILINE)
    quoted = [fragment for cell in cells for fragment in re.findall(r"`(.+?)`", cell)]
    files = [
        path
        for name in PACKAGES
        for path in (ROOT / name).rglob("*.py*")
        if path.suffix in (".py", ".pyx")
    ]
    source = "".join(path.read_text() for path in files)
    assert quoted
    assert [fragment for fragment in quoted if fragment not in source] == []
