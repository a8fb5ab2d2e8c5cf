import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from dflash_gguf.formats.errors import DFlashError
from dflash_gguf.runtime.text import sandbox
from dflash_gguf.runtime.text.chat_template import ChatTemplate
from support.replies import rendered
from support.tokenizer import CHAT_TEMPLATE

HELLO = [{"role": "user", "content": "Hello"}]
ECHO = "{{ messages[0].content }}"
ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


def render(source, messages=HELLO, options=None):
    return rendered(
        ChatTemplate(source, "model.gguf", "<s>", "</s>"), messages, template_options=options
    ).text


def echo(text):
    return render(ECHO, [{"role": "user", "content": text}])


def test_options_switch_thinking_off():
    prompt = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    assert render(CHAT_TEMPLATE) == prompt
    assert render(CHAT_TEMPLATE, options={"enable_thinking": True}) == prompt
    quiet = render(CHAT_TEMPLATE, options={"enable_thinking": False})
    assert quiet == prompt + "<think>\n\n</think>\n\n"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ bos_token }}{{ eos_token }}{{ not tools }}", "<s></s>True"),
        ("{% for i in range(9) %}{{ i }}{% if i %}{% break %}{% endif %}{% endfor %}", "01"),
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{{ strftime_now('%Y') | int > 2000 }}", "True"),
        ("aa{% generation %}b{% endgeneration %}c", "aabc"),
        ("  {% if true %}\nx\n  {% endif %}\n", "x\n"),
    ],
)
def test_hugging_face_conventions(source, expected):
    assert render(source) == expected


@pytest.mark.parametrize("text", ["{{ 6 * 7 }}\n\0\u2028😀", "long " * 500_000], ids=len)
def test_content_passes_through_unchanged(text):
    assert echo(text) == text


def test_a_tool_call_needs_no_content():
    call = {"role": "assistant", "tool_calls": [{"name": "clock"}]}
    assert '"name": "clock"' in render(ECHO, [call])


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([], None, "one or more messages"),
        (HELLO[0], None, "one or more messages"),
        (["Hello"], None, r"messages\[0\].*role"),
        ([*HELLO, {"content": "x"}], None, r"messages\[1\].*role"),
        ([{"role": "user"}], None, "content is not a string"),
        ([{"role": "user", "content": [{"type": "image"}]}], None, "content is not text"),
        ([{"role": "user", "content": "\udcff"}], None, "not valid Unicode"),
        ([{**HELLO[0], "when": object()}], None, "plain JSON data"),
        (HELLO, ["enable_thinking"], "string keys"),
        (HELLO, {"messages": []}, "cannot be named messages"),
        (HELLO, {"tools": [len]}, "plain JSON data"),
    ],
)
def test_bad_arguments_are_named(messages, options, cause):
    with pytest.raises(DFlashError, match=cause):
        render(CHAT_TEMPLATE, messages, options)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "refuses these messages: Roles must"),
        ("{{ raise_exception('\x1b[2J' * 9999) }}", r"\\x1b\[2J"),
        ("\n{% if %}", "Unexpected token"),
        ("{{ missing.field() }}", "line 1: .*not a function"),
        ("{% include 'other' %}", "include"),
        ("{% for i in range(1500) %}" + "x" * 1000 + "{% endfor %}", "far more text"),
        ("{{ ('x' * 10000) * 1000000 }}", "too much memory|too long"),
        ("{{ range(1000000000) | list }}", "too much memory|too long|range"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "nested"),
        pytest.param("{{ " + "(" * 200_000 + "1" + ")" * 200_000 + " }}", "nest", id="deep"),
        (ENDLESS, "takes too long"),
    ],
)
def test_a_failing_template_gives_one_short_error_and_harms_no_other(source, cause):
    with pytest.raises(DFlashError, match=cause) as caught:
        render(source)
    assert caught.value.subject == "model.gguf"
    assert len(caught.value.cause) < 400
    assert echo("next") == "next"


def test_threads_get_their_own_prompts():
    texts = [str(number) for number in range(100)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(echo, texts)) == texts


def test_a_slow_template_holds_up_no_other():
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(render, ENDLESS)
        while not slow.running():
            pass
        assert [echo(text) for text in "abc"] == ["a", "b", "c"]
        assert not slow.done()


def test_an_interrupted_render_leaves_no_reply_behind():
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            render(ENDLESS)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert echo("next") == "next"


def test_a_forked_process_does_not_share_the_worker():
    script = f"""
import os, sys
from dflash_gguf.runtime.text.chat_template import ChatTemplate
template = ChatTemplate({ECHO!r}, "model.gguf")
template.render(dict(messages={HELLO!r}))
child = os.fork()
for turn in range(200):
    text = f"{{child}} {{turn}}"
    assert template.render(dict(messages=[dict(role="user", content=text)]))["prompt"] == text
sys.exit(bool(child and os.waitpid(child, 0)[1]))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_worker_that_is_killed_from_outside_costs_no_answer():
    worker, exchange = sandbox._Worker(), sandbox._Worker._exchange

    def killed_once(request):
        del worker._exchange
        exchange(worker, request)
        worker._process.kill()
        return worker._process.stdout.readline()

    worker._exchange = killed_once
    assert worker.ask('[2, "grammar", "start: \\"a\\""]') == ("text", "")
    worker.stop()
