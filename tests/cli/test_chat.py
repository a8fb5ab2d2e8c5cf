from support.commands import Terminal, assert_one_error, invoke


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
