import json

import pytest

from dflash_gguf.cli import charts
from support.commands import assert_one_error, invoke


@pytest.fixture
def bench(flags):
    def run(*more, **options):
        limit = [] if "--max-tokens" in more else ["--max-tokens", 8]
        return invoke("bench", *flags, *limit, *more, **options)

    return run


def test_tables_end_in_a_verdict(bench):
    output = bench("--prompts", 2, "--width", "auto", "--width", 4).stdout
    for part in ("Thinking off", "Thinking on", "arithmetic", "Verify ms", "at width 4", "2 of 2"):
        assert part in output
    assert output.split("\n\n")[-1].startswith("With thinking off, the draft ")
    assert output.rstrip().endswith("--probe")


def test_a_draft_that_hits_is_not_sent_to_the_probe(files):
    result = invoke(
        "bench", "-m", files[0], "-md", files[0], "--threads", 1, "--max-tokens", 8, "Hi"
    )
    assert (result.exit_code, "--probe" in result.stdout) == (0, False)


def test_json_for_given_prompts(bench):
    piped = "Two\r\n\r\nThree\r\n".encode("utf-16")
    result = json.loads(bench("One", "--prompt-file", "-", "--raw", "--json", input=piped).stdout)
    assert list(result) == ["prompts", "max_tokens", "comparisons", "verdict"]
    (comparison,) = result["comparisons"]
    assert (result["prompts"], comparison["thinking"]) == (3, None)
    assert [setting["width"] for setting in comparison["settings"]] == [1, "auto", 2, 4, 8]


def test_a_file_of_tasks_greedy_and_sampled(bench, tmp_path):
    lines = [{"category": task, "turns": [f"Say {n}"]} for task in ("qa", "rag") for n in range(5)]
    lines[0] = {"task": "qa", "messages": [{"role": "user", "content": "Hi"}]}
    path = tmp_path / "prompts.jsonl"
    path.write_text("\r\n".join(map(json.dumps, lines)), encoding="utf-8-sig")
    flags = "--prompt-file", path, "--prompts", 4, "--width", 3, "--no-thinking", "--sampled"
    result = json.loads(bench(*flags, "--json").stdout)
    assert (result["prompts"], [c["sampled"] for c in result["comparisons"]]) == (4, [False, True])
    for comparison in result["comparisons"]:
        drafted = comparison["settings"][1]
        assert (list(drafted["answer_speedup_by_kind"]), drafted["same_text"]) == (["qa", "rag"], 4)
    assert "With thinking off and sampling, the draft" in bench(*flags).stdout


def test_a_prompt_that_cannot_be_answered_is_named_before_any_is(bench):
    piped = '{"prompt": "Hi"}\n{"messages": [{"content": "Hi"}]}'
    assert_one_error(bench("--prompt-file", "-", input=piped), "standard input, line 2")


def test_plot_replaces_a_file_only_by_force(bench, tmp_path):
    plot = tmp_path / "bench.png"
    plot.write_text("mine")
    assert_one_error(bench("Hi", "--plot", plot), "already exists")
    assert plot.read_text() == "mine"
    assert bench("Hi", "--width", 2, "--plot", plot, "--force").exit_code == 0
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_plot_names_its_extra(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(charts, "find_spec", lambda _: None)
    assert_one_error(bench("--plot", tmp_path / "bench.png"), "dflash-gguf[plot]")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--plot bench.docx", "format is unknown"),
        ("--plot absent/bench.png", "folder is missing"),
        ("--width 1", "plain decoding"),
        ("--width 99", "from 1 to 64"),
        ("--max-tokens 1", "from 2"),
        ("--raw --thinking", "enable_thinking"),
    ],
)
def test_unusable_input_is_one_error(arguments, cause, bench):
    assert_one_error(bench(*arguments.split()), cause)
