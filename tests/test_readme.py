"""The README's commands run and print what it shows, and the manual's links lead somewhere."""

import re
import shlex
import shutil
import subprocess
import sys

from support.causal_lms import write_causal_lm
from support.commands import invoke
from support.docs import ROOT, examples, run_python
from support.hub import serve_hub
from support.server import Server
from support.training import QUICK_FLAGS, write_learnable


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


def test_the_readmes_server_starts_from_two_ids(tmp_path, monkeypatch):
    lines = "".join(text for _, text in examples("README.md", "sh")).splitlines()
    [flags] = [line.split()[2:] for line in lines if line.startswith("dflash-gguf serve")]
    # Generated models stand under the two names, in place of a download of 3.7 GB.
    repos = {}
    for name, layers in zip(flags[1::2], (4, 1), strict=True):
        write_causal_lm(folder := tmp_path / str(layers), num_hidden_layers=layers)
        repos[name.partition(":")[0]] = {file.name: file.read_bytes() for file in folder.iterdir()}
    with serve_hub(repos, tmp_path / "hub", monkeypatch) as hub:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        with Server(*flags) as server:
            messages = [{"role": "user", "content": "Hi"}]
            reply = server.openai.chat.completions.create(
                model="any", messages=messages, max_tokens=8, extra_body={"ignore_eos": True}
            )
            assert server.http.get("/").json()["draft"] == "SmolLM2-135M-Instruct-q4_k_m"
            assert server.logged("the draft 'SmolLM2-135M-Instruct-q4_k_m'")
    assert reply.usage.completion_tokens == 8
    assert {path.name for path in (tmp_path / "cache").rglob("*.gguf")} == {
        "SmolLM2-1.7B-Instruct-q4_k_m.gguf",
        "SmolLM2-135M-Instruct-q4_k_m.gguf",
    }


def test_the_readmes_training_writes_a_draft(tmp_path, monkeypatch):
    lines = "".join(text for _, text in examples("README.md", "sh")).splitlines()
    [words] = [line.split()[1:] for line in lines if line.startswith("dflash-gguf train")]
    monkeypatch.chdir(tmp_path)
    write_learnable(tmp_path / "target.gguf")
    # The later --minutes counts.
    assert invoke(*words, "--minutes", 0.08, *QUICK_FLAGS).exit_code == 0
    assert invoke("validate", "my-draft/draft.gguf", "--target", "target.gguf").exit_code == 0


def test_the_publishers_guide_runs_on_the_demo_draft(demo_pair, tmp_path):
    (tmp_path / "target.gguf").symlink_to(demo_pair[0])
    shutil.copytree(ROOT / "cli/data/demo-draft", tmp_path / "checkpoint")
    lines = [text for _, text in examples("docs/publishing.md", "sh")]
    # The probes take minutes on a real model, and have their own tests.
    script = "".join(line for line in lines if "--probe" not in line)
    script = script.replace("dflash-gguf ", f"{shlex.quote(sys.executable)} -m dflash_gguf.cli ")
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True)

    written = {path.name for path in (tmp_path / "kit").iterdir()}
    assert len(written) == 8
    assert set(re.findall(r"kit/([\w.-]+)", "".join(lines))) <= written
    assert all(name in (tmp_path / "files.md").read_text() for name in written)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_page_and_a_heading():
    links = [
        (page.parent / (path or page.name), anchor)
        for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text())
    ]
    assert links
    assert [path for path, _ in links if not path.exists()] == []
    assert [(path, name) for path, name in links if name and name not in anchors(path)] == []
