import json

from support.commands import Terminal, assert_one_error, invoke
from support.speakers import HARMONY, TOOLS, real_template, write_speaker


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


def test_the_oldest_turns_make_room(flags):
    result = chat(flags, "Hello there\n" * 8, "--context", 100)
    assert (result.exit_code, len(result.stdout.splitlines())) == (0, 8)
    assert "messages were forgotten" in result.stderr


def test_a_piped_message_that_cannot_fit_is_an_error(flags):
    assert_one_error(chat(flags, "X" * 200, "--context", 100), "no room")


def test_ctrl_c_ends_only_the_answer(flags, tmp_path):
    grammar = tmp_path / "endless.gbnf"
    grammar.write_text(r'root ::= "BEGIN" [a-z ]* "\x00"')
    with Terminal("chat", *flags, "--context", 100_000, "--grammar", grammar) as terminal:
        for _ in range(2):
            terminal.expect("> ")
            terminal.type("Hi\n")
            terminal.expect("BEGIN")
            terminal.type("\x03")
        terminal.expect("> ")
        terminal.type("\x04")
        assert terminal.status() == 0


def test_gpt_oss_holds_several_turns_and_its_reasoning_stands_apart(tmp_path):
    reply = ["<|channel|>", "analysis", "<|message|>", "Add them.", "<|end|>", "<|start|>"]
    reply += ["assistant<|channel|>final<|message|>", "Four.", "<|return|>"]
    target = write_speaker(tmp_path / "t.gguf", real_template("gpt-oss"), reply, markers=HARMONY)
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
