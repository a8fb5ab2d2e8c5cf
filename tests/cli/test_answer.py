from dflash_gguf import Chunk, Result, Stats
from dflash_gguf.cli.answer import answer


class Scripted:
    def stream(self, request):
        yield Chunk("right", 1, from_draft=True)
        yield Chunk(" own", 2)
        yield Chunk("", result=Result("right own", [1, 2], "stop", Stats([2], 2, 1, 1, 1, 0)))


def test_only_accepted_guesses_are_coloured(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.delenv("NO_COLOR", raising=False)
    answer(Scripted(), "", {}, colour=True)
    assert capsys.readouterr().out == "\x1b[32mright\x1b[0m own\n"
    monkeypatch.setenv("NO_COLOR", "1")
    answer(Scripted(), "", {}, colour=True)
    assert capsys.readouterr().out == "right own\n"


class Interleaved:
    def stream(self, request):
        yield Chunk("", content="\x1b[1mone")
        yield Chunk("", reasoning="\x1b[2J")
        yield Chunk("", content="\rtwo", result=Result("", [], "stop", Stats([], 0, 0, 0, 1, 0)))


def test_a_pipe_gets_the_exact_text_while_a_terminal_beside_it_gets_escapes(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    answer(Interleaved(), "", {}, apart=True)
    out, err = capsys.readouterr()
    assert out == "\x1b[1mone\rtwo\n"
    assert "\\x1b[2J" in err and "\x1b[2J" not in err
