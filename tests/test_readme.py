"""The README's commands run and print what it shows, and the manual's links lead somewhere."""

import re
import shlex
import subprocess
import sys

from support.docs import ROOT, examples, run_python


def test_the_readmes_examples_run_and_print_what_it_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sessions = "".join(text for _, text in examples("README.md", "console"))
    steps = [step.splitlines() for step in re.split(r"^\$ ", sessions, flags=re.MULTILINE)[1:]]
    assert len(steps) == 4
    for command, *shown in steps:
        words = [word.replace("/path/to/dflash-gguf", str(ROOT)) for word in shlex.split(command)]
        done = subprocess.run(
            [sys.executable, "-m", "dflash_gguf.cli", *words[1:]], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        printed = {line.rstrip() for line in (done.stdout + "\n" + done.stderr).splitlines()}
        assert {line.rstrip() for line in shown} - {"..."} <= printed

    run_python("README.md")
    assert "blue" in capsys.readouterr().out


def test_every_link_between_pages_exists():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [
        page.parent / link
        for page in pages
        for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
