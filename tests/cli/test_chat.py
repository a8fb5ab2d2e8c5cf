import json
import re

import pytest

from support.commands import Terminal, assert_one_error, invoke
from support.reciters import as_tokens, write_reciter
from support.speakers import TOOLS, real_template, write_speaker

# A line editor asks the terminal to mark what is pasted, and so shows that it is listening.
READY = "\x1b[?2004h"


def chat(flags, lines, *arguments):
    return invoke("chat", *flags, "--max-tokens", 6, *arguments, input=lines)


def test_each_answer_follows_the_conversation(flags, expected):
    messages, answers = [{"role": "system", "content": "Be brief."}], []
    for message in ("One", "Two\nlines"):
        messages.append({"role": "user", "content": message})
        answers.append(expected(messages, max_tokens=6).text)
        messages.append({"role": "assistant", "content": answers[-1]})
    lines = "One\r\n\r\nTwo\\\r\nlines\r\n/clear\r\nOne\r\n/exit\r\nUnread".encode("utf-16")
    result = chat(flags, lines, "--system", "Be brief.")
    assert (result.exit_code, result.stdout.splitlines()) == (0, [*answers, answers[0]])


def test_old_turns_go_early_enough_that_no_answer_is_cut_off(flags):
    result = chat(flags, "Hello there\n" * 12, "--context", 100)
    assert (result.exit_code, result.stderr.count("[6 tokens, ")) == (0, 12)
    assert "messages were forgotten" in result.stderr
    assert "warning" not in result.stderr


def test_a_piped_message_that_cannot_fit_is_an_error(flags):
    assert_one_error(chat(flags, "X" * 200, "--context", 100), "no room")


def test_piped_messages_leave_no_input_for_a_flag(flags):
    assert_one_error(chat(flags, "[]", "--tools", "-"), "both the messages and --tools")


@pytest.fixture
def typed(flags, expected):
    """Types each of `keys` into a chat, and checks that `message` was what the model got."""

    def check(message, *keys):
        answer = expected(message, max_tokens=30, regex="[a-z]{20}").text
        with Terminal("chat", *flags, "--max-tokens", 30, "--regex", "[a-z]{20}") as terminal:
            for part in keys:
                terminal.expect(READY)
                terminal.type(part)
            terminal.expect(answer)
            terminal.expect(READY)
            terminal.type("\x04")
            assert terminal.status() == 0
        assert terminal.shown.count(b" tokens, ") == 1
        return terminal.shown.decode()

    return check


def test_a_pasted_block_is_one_message(typed):
    typed("One\n\n/exit\nTwo", "\x1b[200~One\r\r/exit\rTwo\x1b[201~\r")


def test_a_backslash_starts_a_new_line(typed):
    typed("One\nTwo", "One\\\rTwo\r")


def test_ctrl_c_clears_the_line(typed):
    typed("Right", "Wrong\x03", "Right\r")


def test_help_lists_the_keys_and_is_no_message(typed):
    assert "/clear  forgets" in typed("Hi", "/help\r", "Hi\r")


def test_a_dumb_terminal_gets_no_cursor_moves(flags):
    with Terminal("chat", *flags, kind="dumb") as terminal:
        terminal.expect("> ")
        terminal.type("/exit\r")
        assert terminal.status() == 0
    assert not re.search(rb"\x1b\[\d*[A-DJ]", terminal.shown)


def test_at_a_terminal_old_turns_are_dropped_before_the_answer(flags):
    with Terminal("chat", *flags, "--context", 100, "--max-tokens", 20) as terminal:
        for _ in range(4):
            terminal.expect(READY)
            terminal.type("Hello there\r")
            terminal.expect("[20 tokens, ")
        assert b"messages were forgotten" in terminal.shown


def test_ctrl_c_ends_only_the_answer(flags, tmp_path):
    grammar = tmp_path / "endless.gbnf"
    grammar.write_text(r'root ::= "BEGIN" [a-z ]* "\x00"')
    with Terminal("chat", *flags, "--context", 100_000, "--grammar", grammar) as terminal:
        for _ in range(2):
            terminal.expect(READY)
            terminal.type("Hi\r")
            terminal.expect("BEGIN")
            terminal.type("\x03")
        terminal.expect(READY)
        terminal.type("\x04")
        assert terminal.status() == 0


def test_gpt_oss_holds_several_turns_and_its_reasoning_stands_apart(tmp_path):
    reply = "<|channel|>analysis<|message|>Add them.<|end|>"
    reply += "<|start|>assistant<|channel|>final<|message|>Four."
    prompt = "<|end|><|start|>assistant"
    target = write_reciter(tmp_path / "t.gguf", real_template("gpt-oss"), prompt, as_tokens(reply))
    result = invoke("chat", "--target", target, "--threads", 1, input="Two and two?\nSure?\nOK?\n")
    assert (result.exit_code, result.stdout) == (0, "Four.\n" * 3)
    assert result.stderr.splitlines()[::2] == ["Add them."] * 3


def test_the_message_after_a_call_is_its_result(tmp_path):
    call = {"name": "get_weather", "arguments": {"city": "Oslo"}}
    template = real_template("qwen3") + "{% if messages[-1].role == 'tool' %}!{% endif %}"
    reply = ["<tool_call>", json.dumps(call), "</tool_call>", "<|im_end|>"]
    target = write_speaker(tmp_path / "t.gguf", template, reply, {"!": ["Sunny.", "<|im_end|>"]})
    (tools := tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    flags = ["--target", target, "--threads", 1, "--tools", tools]
    result = invoke("chat", *flags, input="Weather?\nsun\n")
    assert result.stdout.splitlines() == [json.dumps(call), "Sunny."]
