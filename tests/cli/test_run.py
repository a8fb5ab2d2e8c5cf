import inspect
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import threading
from unittest import mock

import pytest

import dflash_gguf as dg
from dflash_gguf.cli import inputs, run
from dflash_gguf.runtime.engine_core import EngineCore
from support.commands import PATIENCE, PROGRAM, Terminal, assert_one_error, invoke
from support.gguf_edit import Gguf
from support.speakers import write_speaker
from support.targets import CONTEXT
from support.tokenizer import CHAT_TEMPLATE

PROMPT = "Déjà vu?\nSay more."
# Long enough that only an interrupt ends it.
ENDLESS = ["--context", 100_000]


@pytest.fixture
def answer(flags):
    def ask(*arguments, **options):
        limit = [] if "--max-tokens" in arguments else ["--max-tokens", 12]
        result = invoke("run", *flags, *limit, "--json", *arguments, **options)
        assert (result.exit_code, result.stderr) == (0, "")
        return json.loads(result.stdout)

    return ask


def test_text_goes_to_stdout_and_speed_to_stderr(flags, expected):
    result = invoke("run", *flags, "--max-tokens", 12, PROMPT)
    assert result.stdout == expected(PROMPT, max_tokens=12).text + "\n"
    assert result.stderr.startswith("[12 tokens, ")


def test_run_and_chat_share_a_prompt_cache(answer, flags, tmp_path):
    cache, prompt = ["--prompt-cache", tmp_path, "--prompt-cache-size", 0.5], "1 2 3 4 " * 20 + "5"
    assert invoke("chat", *flags, "--max-tokens", 2, *cache, input=prompt).exit_code == 0
    warm, cold = answer(*cache, prompt), answer(prompt)
    assert warm["text"] == cold["text"]
    assert warm["stats"]["cached_tokens"] == warm["stats"]["prompt_tokens"] - 1


def test_json(answer, expected):
    result, truth = answer("--width", 4, PROMPT), expected(PROMPT, max_tokens=12)
    stats = result.pop("stats")
    parts = {"reasoning": "", "content": truth.text, "tool_calls": [], "logprobs": []}
    parts["prompt_logprobs"] = []
    assert result == {"text": truth.text, "tokens": truth.tokens, "finish_reason": "length"} | parts
    assert sum(stats["round_lengths"]) == 11
    assert stats["tokens_per_round"] == 11 / len(stats["round_lengths"])
    assert (list(truth.to_dict()["stats"]), truth.to_dict()["text"]) == (list(stats), truth.text)
    assert min(stats["decode_tokens_per_second"], stats["prompt_tokens_per_second"]) > 0


def test_every_option_of_the_api_has_a_flag():
    names = {
        *inspect.signature(dg.Engine).parameters,
        *inspect.signature(dg.Engine.stream).parameters,
    }
    names -= {parameter.name for parameter in run.command.params}
    for_many_callers = {"parallel", "conversations", "cache_salt", "cache_prompt"}
    for_programs = {"cancel", "progress", "continue_final_message", "suffix"}
    assert names == {"self", "template_options", *for_programs, *for_many_callers}


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ("--raw", {"raw": True}),
        ("--no-thinking", {"template_options": {"enable_thinking": False}}),
        (
            "--template-option enable_thinking=False",
            {"template_options": {"enable_thinking": False}},
        ),
        ("--temperature 2 --top-k 9 --seed 5", {"temperature": 2, "top_k": 9, "seed": 5}),
        ("--presence-penalty -9", {"presence_penalty": -9}),
        ("--stop e --stop a", {"stop": ["e", "a"]}),
        ("--reasoning-effort none", {"template_options": {"enable_thinking": False}}),
    ],
)
def test_flags_reach_the_engine(arguments, options, answer, expected):
    tokens = answer(*arguments.split(), PROMPT)["tokens"]
    assert tokens == expected(PROMPT, max_tokens=12, **options).tokens
    assert tokens != expected(PROMPT, max_tokens=12).tokens


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ("--reasoning-budget 0", {"reasoning_budget": 0}),
        ("--reasoning-budget -1", {"reasoning_budget": None}),
        ("--min-tokens 3 --ignore-eos", {"min_tokens": 3, "ignore_eos": True}),
        ("--no-parallel-tool-calls", {"parallel_tool_calls": False}),
        ("--prompt-logprobs", {"prompt_logprobs": True}),
    ],
)
def test_flags_become_the_options_of_the_request(arguments, options, answer):
    with mock.patch.object(
        EngineCore, "stream", autospec=True, side_effect=EngineCore.stream
    ) as spy:
        answer(*arguments.split(), PROMPT)
    assert vars(spy.call_args.args[1]).items() >= options.items()


def test_an_option_that_the_template_lacks_gets_a_warning(files, tmp_path):
    plain = Gguf.read(files[0]).key("tokenizer.chat_template", "{{ messages[0].content }}")
    target = plain.write(tmp_path / "target.gguf")
    flags = ["--target", target, "--threads", 1, "--max-tokens", 1]
    result = invoke("run", *flags, "--thinking", PROMPT)
    assert result.exit_code == 0
    assert "has no option enable_thinking" in result.stderr
    assert invoke("run", *flags, PROMPT).stderr == ""


def test_system_message(answer, expected):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": PROMPT}]
    truth = expected(messages, max_tokens=12)
    assert answer("--system", "Be brief.", PROMPT)["tokens"] == truth.tokens


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prompt_from_a_file_or_a_pipe(encoding, answer, expected, tmp_path):
    data = f"{PROMPT}\n".replace("\n", "\r\n").encode(encoding)
    (tmp_path / "prompt.txt").write_bytes(data)
    results = answer("--prompt-file", tmp_path / "prompt.txt"), answer(input=data)
    truth = expected(PROMPT, max_tokens=12)
    for result in (*results, answer("-", input=data)):
        assert result["tokens"] == truth.tokens
        assert result["stats"]["prompt_tokens"] == truth.stats.prompt_tokens


@pytest.mark.parametrize(
    ("arguments", "piped", "prompt"),
    [
        ("Summarise", "One.\nTwo.\n", "One.\nTwo.\n\nSummarise"),
        ("--prompt-file - Summarise", "One.\n", "One.\n\nSummarise"),
        ("--prompt-file - -", "One.\n", "One."),
        ("--prompt-file notes Summarise", "", "Notes.\n\nSummarise"),
        ("--prompt-file notes Summarise", "One.\n", "Notes.\n\nOne.\n\nSummarise"),
        ("--prompt-file notes", "One.\n", "Notes.\n\nOne."),
        ("--prompt-file notes -", "One.\n", "Notes.\n\nOne."),
        ("Summarise", " \r\n", "Summarise"),
        ("--raw Two", "One.\r\n ", "One.\r\n Two"),
        ("--grammar - Summarise", "root ::= .*", "Summarise"),
    ],
)
def test_the_prompt_is_the_file_then_the_pipe_then_the_argument(
    arguments, piped, prompt, answer, expected, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").write_text("Notes.\n")
    result = answer(*arguments.split(), input=piped.encode())
    truth = expected(prompt, max_tokens=12, raw="--raw" in arguments)
    assert result["tokens"] == truth.tokens
    assert result["stats"]["prompt_tokens"] == truth.stats.prompt_tokens


# The second is how nohup leaves it.
@pytest.mark.parametrize("redirection", ["<&-", "0> /dev/null"])
def test_a_closed_input_is_no_text(redirection, flags, expected):
    command = shlex.join([*PROGRAM, "run", *map(str, flags), "--max-tokens", "4", "Hi"])
    done = subprocess.run(["sh", "-c", f"{command} {redirection}"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, expected("Hi", max_tokens=4).text + "\n")


def test_a_slow_pipe_is_waited_for_with_a_note(monkeypatch):
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    notes = []

    def write_late():
        os.write(writer, b"Two.")
        os.close(writer)

    def note(text):
        notes.append(text)
        os.write(writer, b"One. ")
        threading.Timer(0.05, write_late).start()

    monkeypatch.setattr(inputs, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(inputs, "note", note)
    with os.fdopen(reader) as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        assert inputs.read_piped(keep_line_ends=False) == "One. Two."
    assert "< /dev/null" in notes[0]


@pytest.mark.parametrize("name", ["-", "/dev/stdin"])
@pytest.mark.parametrize("kind", ["file", "socket"])
def test_named_input_is_read_once(kind, name, flags, expected, tmp_path):
    (tmp_path / "notes").write_text("One.")
    ours, theirs = socket.socketpair()  # what Node's `spawn` gives a child
    ours.sendall(b"One.")
    ours.shutdown(socket.SHUT_WR)
    command = [*PROGRAM, "run", *map(str, flags), "--max-tokens", "1", "--prompt-file", name, "Sum"]
    with ours, theirs, (tmp_path / "notes").open() as file:
        done = subprocess.run(
            command, stdin=file if kind == "file" else theirs, capture_output=True
        )
    assert (done.returncode, done.stderr) == (0, b"")
    assert done.stdout.decode() == expected("One.\n\nSum", max_tokens=1).text + "\n"


@pytest.mark.parametrize(
    ("arguments", "warning"),
    [
        ("--seed 1 --seed=2", "--seed is given 2 times"),
        ("-m absent.gguf", "--target is given 2 times"),
        ("--thinking --no-thinking", "--thinking/--no-thinking is given 2 times"),
        ("--logit-bias 65=1 --logit-bias 65=2", "sets 65 more than once, and only 2.0 counts"),
        ("--template-option enable_thinking=true --no-thinking", "only False counts"),
        ("--stop a --stop b --json --json", ""),
        ("--system --seed --seed 1", ""),
    ],
)
def test_a_repeated_flag_is_never_dropped_in_silence(arguments, warning, flags):
    result = invoke("run", *arguments.split(), *flags, "--max-tokens", 1, "Hi")
    assert (result.exit_code, result.stderr.count("warning: ")) == (0, bool(warning))
    assert warning in result.stderr


def test_llama_cpps_flags_work_on_a_cpu_build(files, expected):
    arguments = ["-m", files[0], "-md", files[1], "--gpu-layers", 99, "--threads", 1]
    result = invoke("run", *arguments, "--max-tokens", 12, PROMPT)
    assert result.stdout == expected(PROMPT, max_tokens=12).text + "\n"
    assert "so all run on the CPU" in result.stderr


@pytest.mark.parametrize("beyond", [0, 1])
def test_a_context_past_the_models_training_gets_a_warning(beyond, flags):
    result = invoke("run", *flags, "--context", CONTEXT + beyond, "--max-tokens", 1, "Hi")
    assert result.exit_code == 0
    assert result.stderr.count(f"it was trained on {CONTEXT} tokens") == beyond


@pytest.mark.parametrize("length", [100, CONTEXT - 30, CONTEXT + 100])
def test_the_context_that_an_error_names_is_enough(length, flags):
    arguments = [*flags, "--raw", "--max-tokens", 4, "--json", "X" * length]
    (enough,) = re.findall(r"--context to (\d+)", invoke("run", "--context", 50, *arguments).stderr)
    result = invoke("run", "--context", enough, *arguments)
    assert json.loads(result.stdout)["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("context", "advice"),
    [(CONTEXT - 9, f"to {CONTEXT}\n"), (CONTEXT, "past the model's training")],
)
def test_a_cut_off_answer_names_a_context_within_the_training(context, advice, flags):
    result = invoke("run", *flags, "--context", context, "--raw", "X" * (context - 4))
    assert advice in result.stderr


def test_a_draft_that_keeps_missing_is_sent_to_the_probe(files, flags):
    advice = f"dflash-gguf validate {files[1]} --target {files[0]} --probe"
    arguments = ["--width", 4, "--max-tokens", 30, PROMPT]
    assert advice in invoke("run", *flags, *arguments).stderr
    for sound in (["--draft", files[0]], []):
        result = invoke("run", "--target", files[0], *sound, "--threads", 1, *arguments)
        assert (result.exit_code, "--probe" in result.stderr) == (0, False)


def test_a_raw_prompt_keeps_its_line_ends(answer):
    assert answer("--raw", input=b"A\r\nB\n")["stats"]["prompt_tokens"] == 5


def test_control_characters_are_escaped_only_on_a_terminal(flags, answer, tmp_path):
    grammar = tmp_path / "escape.gbnf"
    grammar.write_text(r'root ::= "\x1b[2J\r\x07\u009b\u202e\tA\r\n"')
    arguments = ["--grammar", grammar, "--max-tokens", 30, "Hi"]
    text = "\x1b[2J\r\x07\x9b\u202e\tA\r\n"
    assert answer(*arguments)["text"] == text
    assert invoke("run", *flags, *arguments).stdout_bytes == text.encode()
    with Terminal("run", *flags, *arguments) as terminal:
        assert terminal.status() == 0
    assert b"\\x1b[2J\\r\\x07\\x9b\\u202e\tA\\r\r\n" in terminal.shown


def test_a_character_that_the_terminal_lacks(flags, tmp_path):
    grammar = tmp_path / "kanji.gbnf"
    grammar.write_text('root ::= "日"', encoding="utf-8")
    assert (
        invoke("run", *flags, "--grammar", grammar, "Hi", charset="latin-1").stdout == "\\u65e5\n"
    )


def test_a_warning_is_one_line(flags):
    result = invoke("run", *flags, "--context", 40, "--json", "Hi")
    assert json.loads(result.stdout)["finish_reason"] == "context"
    assert result.stderr.startswith("warning: the answer was cut off")
    assert result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("arguments", "piped", "cause"),
    [
        ([], b" \n", "there is none"),
        (["--prompt-file", "-", "Hi"], b" \n", "standard input: it is empty"),
        (["-", "--tools", "-"], b"[]", "both PROMPT and --tools would read it"),
        (["Hi"], b"\x89PNG\0", "standard input: byte 0 is not valid"),
        ([], b"caf\xe9", "not valid UTF-8"),
        ([""], None, "there is none"),
        (["--prompt-file", "absent.txt"], None, "absent.txt: No such file"),
        (["Hi", "--grammar", "."], None, "Is a directory"),
        (["Hi", "--grammar", "-"], b"root ::= (", "grammar"),
        (["Hi", "--raw", "--system", "x"], None, "chat template"),
        (["Hi", "--raw", "--reasoning-budget", "0"], None, "chat template"),
        (["Hi", "--no-thinking", "--reasoning-effort", "low"], None, "low contradicts"),
        (["Hi", "--prompt-logprobs"], None, "Add --json"),
        (["Hi", "--template-option", "x"], None, "NAME=VALUE"),
        (["Hi", "--top-p", "nan"], None, "from 0 to 1"),
        (["Hi", "--width", "0"], None, "from 1 to 64"),
        (["Hi", "--device", "Abacus"], None, "Abacus"),
        (["Hi" * 40, "--context", "20"], None, "no room"),
    ],
)
def test_unusable_input_is_one_error(arguments, piped, cause, flags):
    assert_one_error(invoke("run", *flags, *arguments, input=piped), cause)


def test_ctrl_c_ends_the_run_and_the_bar_shows_first(flags):
    with Terminal("run", *flags, *ENDLESS, "--grammar", "/dev/stdin", "word " * 200) as terminal:
        terminal.type('root ::= "BEGIN" [a-z ]* "\\x00"\n\x04')
        terminal.expect("Reading the prompt")
        terminal.expect("BEGIN")
        terminal.type("\x03")
        assert terminal.status() == 130
        assert terminal.shown.endswith(b"interrupted\r\n")


def test_ctrl_c_stops_within_a_round(flags, monkeypatch):
    stream = EngineCore.stream

    def interrupted(*arguments, **options):
        for count, chunk in enumerate(stream(*arguments, **options), 1):
            if count == 5:
                os.kill(os.getpid(), signal.SIGINT)
            yield chunk

    monkeypatch.setattr(EngineCore, "stream", interrupted)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    result = invoke("run", *flags, "--width", 1, "--json", "Hi")
    assert signal.signal(signal.SIGINT, usual) is signal.default_int_handler
    answer = json.loads(result.stdout)
    assert (result.exit_code, answer["finish_reason"], len(answer["tokens"])) == (
        130,
        "cancelled",
        5,
    )


def test_a_closed_pipe_ends_the_run_quietly(flags):
    command = [*PROGRAM, "run", *map(str, [*flags, *ENDLESS]), "Hi"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        process.stdout.close()
        assert process.wait(PATIENCE) == 141
        assert [line for line in process.stderr if b"it was trained on" not in line] == []


def test_a_schema_file_shapes_the_answer(flags, tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"enum": ["é"]} // one', "utf-16")
    assert invoke("run", *flags, "--json-schema", schema, "Hi").stdout == '"é"\n'
    schema.write_text('{"enum": ')
    assert_one_error(invoke("run", *flags, "--json-schema", schema, "Hi"), "not valid JSON")


def test_logit_bias_and_logprobs(flags):
    options = [*flags, "--max-tokens", 2, "--logprobs", 3, "Hi"]
    result = json.loads(invoke("run", *options, "--json", "--logit-bias", "65=100").stdout)
    assert [(x["text"], len(x["top"])) for x in result["logprobs"]] == [("A", 3)] * 2
    assert_one_error(invoke("run", *options), "Add --json")
    assert_one_error(invoke("run", *options, "--logit-bias", "A=1"), "is not ID=X")


def test_a_pipe_gets_the_reasoning_unless_a_form_is_asked_for(tmp_path):
    reply = ["<think>", "Hm.", "</think>", "\n\n", "Yes", "<|im_end|>"]
    flags = ["--target", write_speaker(tmp_path / "t.gguf", CHAT_TEMPLATE, reply), "--threads", 1]
    assert invoke("run", *flags, "Hi").stdout == "<think>Hm.</think>\n\nYes\n"
    shaped = invoke("run", *flags, "--regex", "Yes", "Hi")
    assert (shaped.stdout, shaped.stderr.splitlines()[0]) == ("Yes\n", "Hm.")
