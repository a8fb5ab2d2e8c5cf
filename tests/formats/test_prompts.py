import json

import pytest

from dflash_gguf.formats.prompts import TaskPrompt, parse_prompts, spread
from support.checkpoints import refused

HELLO = [{"role": "user", "content": "Hello"}]


def parsed(text, name="prompts.txt"):
    return [(prompt.task, prompt.prompt) for prompt in parse_prompts(text, name)]


def test_each_form_of_a_line():
    records = [
        {"prompt": "One\u2028line", "task": "mine"},
        {"messages": HELLO, "prompt": None},
        {"question_id": 81, "category": "writing", "turns": ["First", "Second"]},
    ]
    text = "\n\n".join(f" {json.dumps(record, ensure_ascii=False)}" for record in records)
    assert parsed(text) == [("mine", "One\u2028line"), ("given", HELLO), ("writing", "First")]


def test_plain_lines_may_look_like_json():
    assert parsed('{"a": 1}\n{broken\n') == [("given", '{"a": 1}'), ("given", "{broken")]


def test_spec_bench_has_six_tasks():
    categories = "writing coding translation summarization qa math_reasoning rag".split()  # noqa: SIM905
    text = "\n".join(json.dumps({"category": name, "turns": ["Hi"]}) for name in categories)
    assert [task for task, _ in parsed(text)] == ["conversation"] * 2 + categories[2:]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "Hi"', "not valid JSON"),
        ('["Hi"]', "no JSON object"),
        ('{"question": "Hi"}', "no prompt"),
        ('{"prompt": " "}', "no prompt"),
        ('{"turns": []}', "no prompt"),
        ('{"messages": "Hi"}', "no prompt"),
    ],
)
def test_a_bad_line_is_named(line, cause):
    with refused(f"mine.txt, line 3: .*{cause}.*Give each line"):
        parse_prompts(f'{{"prompt": "Hi"}}\n\n{line}', "mine.txt")
    with refused(f"mine.jsonl, line 1: .*{cause}"):
        parse_prompts(line, "mine.jsonl")


def test_a_spread_takes_each_task_in_turn_and_from_all_of_it():
    prompts = [TaskPrompt(task, f"{task}{n}") for task in "ab" for n in range(6)]
    prompts.append(TaskPrompt("c", "c0"))
    assert [prompt.prompt for prompt in spread(prompts, 6)] == ["a0", "b0", "c0", "a2", "b3", "a4"]
    assert sorted(spread(prompts, 99), key=prompts.index) == prompts
