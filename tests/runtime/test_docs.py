"""The manual's examples run, and its tables are complete."""

import inspect
from dataclasses import fields

import pytest

import dflash_gguf as dg
from dflash_gguf.runtime.options import SamplingParams
from support.docs import ROOT, run_python
from support.drafts import write_checkpoint
from support.targets import write_target


def test_the_librarys_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("dflash_gguf.runtime.loading.devices.default_threads", lambda: 1)
    monkeypatch.setattr("dflash_gguf.train.loop.default_threads", lambda: 1)
    write_target("target.gguf")
    write_checkpoint("checkpoint")
    variables = run_python("docs/library.md")

    assert "missing.gguf" in capsys.readouterr().out
    assert variables["report"].ok
    assert variables["trained"].draft.exists()
    assert variables["answer"].text in ("yes", "no")
    assert variables["second"].stats.cached_tokens > 0
    plain = dg.Engine("target.gguf").generate(variables["prompt"], max_tokens=32)
    assert variables["output"][:32] == plain.tokens


def test_the_example_for_users_of_llama_cpp_python_runs(files, monkeypatch):
    monkeypatch.chdir(files[0].parent)
    monkeypatch.setattr("dflash_gguf.runtime.loading.devices.default_threads", lambda: 1)
    variables = run_python("docs/from-llama-cpp-python.md")

    assert variables["message"]["role"] == "assistant"
    assert variables["text"]


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("library", dg.__all__),
        ("library", [f.name for kind in (dg.Result, dg.Stats, dg.Chunk) for f in fields(kind)]),
        ("library", [f.name for k in (dg.TrainingProgress, dg.TrainingResult) for f in fields(k)]),
        ("options", [field.name for field in fields(SamplingParams)]),
        ("options", list(inspect.signature(dg.Engine).parameters)[2:]),
    ],
)
def test_every_public_name_is_documented(page, names):
    text = (ROOT / "docs" / f"{page}.md").read_text()
    assert [name for name in names if f"`{name}`" not in text] == []
