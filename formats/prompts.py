"""A file of prompts: JSON Lines, or plain text with a prompt on each line."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

from .errors import DFlashError
from .text import parse_json_value

UNNAMED_TASK = "given"

_KEYS = ("prompt", "messages", "turns")
_FIX = 'Give each line as {"prompt": "..."}, {"messages": [...]} or {"turns": ["..."]}.'
# Spec-Bench keeps MT-Bench's categories on its lines, and reports them as one task.
_SPEC_BENCH = {"translation", "summarization", "qa", "math_reasoning", "rag"}
_MT_BENCH = {
    "writing",
    "roleplay",
    "reasoning",
    "math",
    "coding",
    "extraction",
    "stem",
    "humanities",
}


@dataclass(frozen=True)
class TaskPrompt:
    """A user's message or a list of messages. `origin` names its line in an error."""

    task: str
    prompt: str | list[dict[str, Any]]
    origin: str = ""
    # The other keys of its line.
    others: dict[str, Any] = field(default_factory=dict, compare=False)


def parse_prompts(text: str, subject: str) -> list[TaskPrompt]:
    """It is JSON Lines if its name says so, or its first line is an object with a prompt."""
    numbered = enumerate(map(str.strip, text.split("\n")), 1)
    lines = {f"{subject}, line {number}": line for number, line in numbered if line}
    if not (subject.lower().endswith(".jsonl") or _is_record(next(iter(lines.values()), ""))):
        return [TaskPrompt(UNNAMED_TASK, line, origin) for origin, line in lines.items()]
    prompts = [_parse_record(line, origin) for origin, line in lines.items()]
    if not {prompt.task for prompt in prompts} >= _SPEC_BENCH:
        return prompts
    return [replace(p, task="conversation") if p.task in _MT_BENCH else p for p in prompts]


def with_system(messages: list[dict[str, Any]], system: str | None) -> list[dict[str, Any]]:
    """`system` goes first, unless the messages have instructions of their own."""
    instructed = any(message.get("role") in ("system", "developer") for message in messages)
    if system is None or instructed or not messages:
        return messages
    return [{"role": "system", "content": system}, *messages]


def require_text(prompt: TaskPrompt) -> None:
    """Refuse messages, where there is no chat template to make a text of them."""
    if not isinstance(prompt.prompt, str):
        cause = "it has messages, and no chat template is in use"
        raise DFlashError(prompt.origin, cause, 'Give its text as "prompt".')


@contextmanager
def naming_its_line(prompt: TaskPrompt) -> Iterator[None]:
    """An error about the prompt names where that came from."""
    try:
        yield
    except DFlashError as error:
        if prompt.origin and error.subject.startswith(("prompt", "messages")):
            raise DFlashError(prompt.origin, error.cause, error.fix) from None
        raise


def spread(prompts: Sequence[TaskPrompt], count: int) -> list[TaskPrompt]:
    """At most `count`, from each task in turn, and evenly spaced within each."""
    tasks = defaultdict(list)
    for prompt in prompts:
        tasks[prompt.task].append(prompt)
    shares = Counter(prompt.task for prompt in _in_turns(tasks.values())[:count])
    chosen = (
        [tasks[task][at * len(tasks[task]) // share] for at in range(share)]
        for task, share in shares.items()
    )
    return _in_turns(chosen)


def _in_turns(groups: Iterable[list[TaskPrompt]]) -> list[TaskPrompt]:
    return [prompt for row in zip_longest(*groups) for prompt in row if prompt]


def _is_record(line: str) -> bool:
    try:
        value = parse_json_value(line.encode(), "")
    except DFlashError:
        return False
    return isinstance(value, dict) and any(key in value for key in _KEYS)


def _parse_record(line: str, origin: str) -> TaskPrompt:
    try:
        record = parse_json_value(line.encode(), origin)
    except DFlashError as error:
        raise DFlashError(origin, error.cause, _FIX) from None
    if not isinstance(record, dict):
        raise DFlashError(origin, "it is no JSON object", _FIX)
    task = str(record.get("category") or record.get("task") or UNNAMED_TASK)
    others = {key: value for key, value in record.items() if key not in _KEYS}
    match {key: record[key] for key in _KEYS if record.get(key) is not None}:
        case {"messages": [_, *_] as messages} if all(isinstance(m, dict) for m in messages):
            return TaskPrompt(task, list(messages), origin, others)
        # A later turn would depend on the answer to the first.
        case {"prompt": str(prompt)} | {"turns": [str(prompt), *_]} if prompt.strip():
            return TaskPrompt(task, prompt, origin, others)
    raise DFlashError(origin, "it has no prompt", _FIX)
