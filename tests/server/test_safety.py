"""Who is let in, and what a slow, absent or greedy client can cost the others."""

import os
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import anthropic
import httpx
import openai
import pytest

from support.commands import assert_one_error, invoke
from support.scripts import some_tokens
from support.server import Server, wait_for
from support.speakers import write_speaker
from support.tokenizer import CHAT_TEMPLATE

SHORT = {"prompt": "Hi", "max_tokens": 3}
ENDLESS = {"prompt": "Hi", "max_tokens": 60_000, "ignore_eos": True}
PAGE = "https://chat.example"


@pytest.fixture(scope="module")
def small(files):
    with Server("--target", files[0], "--parallel", 1, "--queue", 1, "--context", 65536) as running:
        yield running


def complete(server, body=SHORT, **headers):
    return server.http.post("/v1/completions", json=body, headers=headers)


def test_a_key_is_asked_for_and_an_allowed_page_may_call(files):
    with Server("--target", files[0], "--allow-origin", f"{PAGE}/", key="secret") as server:
        assert server.openai.models.list().data and server.anthropic.models.list().data
        with pytest.raises(openai.AuthenticationError):
            server.openai.with_options(api_key="secrets").models.list()
        with pytest.raises(anthropic.AuthenticationError):
            server.anthropic.with_options(api_key="x").messages.count_tokens(model="m", messages=[])
        paths = ("/health", "/metrics")
        assert [httpx.get(server.url + path).status_code for path in paths] == [200, 401]
        asking = {"Origin": PAGE, "Access-Control-Request-Method": "POST"}
        asking["Access-Control-Request-Headers"] = "authorization"
        assert httpx.options(f"{server.url}/v1/completions", headers=asking).status_code == 200
        assert complete(server, Origin=PAGE).headers["access-control-allow-origin"] == PAGE
        assert complete(server, Origin="https://other.example").status_code == 403
        assert complete(server, Host="llm.example").status_code == 200
        assert not server.logged("secret")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": PAGE}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "rebound.example:8080"}, 403),
        ({"Host": "[broken"}, 403),
        ({"Host": "localhost:8080"}, 200),
        ({"Host": "[::1]:8080"}, 200),
        ({"Host": "host.docker.internal"}, 200),
    ],
    ids=str,
)
def test_web_pages_are_kept_out(headers, status, small):
    assert complete(small, **headers).status_code == status
    assert small.http.get("/v1/models", headers=headers).status_code == status


@pytest.mark.parametrize(("key", "warns"), [([], True), (["--api-key", "k"], False)])
def test_an_open_address_without_a_key_gets_a_warning(key, warns):
    listener = mock.MagicMock()
    listener.__enter__().getsockname.return_value = ("192.0.2.1", 8080)
    with mock.patch("dflash_gguf.cli.serve.listen", return_value=listener):
        result = invoke("serve", "--target", "missing.gguf", "--host", "192.0.2.1", *key)
    assert ("set --api-key" in result.stderr) == warns


def test_bad_flags_are_one_error(files):
    with socket.create_server(("127.0.0.1", 0)) as held:
        flags = ["serve", "--target", files[0], "--port", held.getsockname()[1]]
        assert_one_error(invoke(*flags), "cannot listen there")
    assert_one_error(invoke(*flags, "--api-key", ""), "--api-key: it is empty")


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize("body", [[b" " * (1 << 20)] * 9, [b"[0," * 200_000]], ids=len)
def test_a_huge_body_is_refused(body, declared, small):
    response = small.http.post("/v1/messages", content=b"".join(body) if declared else iter(body))
    assert (response.status_code, response.json()["error"]["type"]) == (413, "request_too_large")


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_says_so_and_a_disconnect_frees_its_place(stream, small):
    body = ENDLESS | {"stream": stream}
    with small.connect("/v1/completions", body), small.connect("/v1/completions", body):
        wait_for(lambda: small.metric("dflash_running") == small.metric("dflash_waiting") == 1)
        refused = complete(small)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        gone = len(small.logged("499 cancelled"))
    wait_for(lambda: len(small.logged("499 cancelled")) == gone + 2)
    assert complete(small).status_code == 200
    assert complete(small, SHORT | {"n": 3}).status_code == 400


def test_a_client_that_never_reads_holds_up_nobody(small):
    # Megabytes of events, more than the sockets can hold.
    body = ENDLESS | {"stream": True, "max_tokens": 1000, "logprobs": 20, "prompt": "12" * 3000}
    generated = small.metric("dflash_generated_tokens_total")
    with small.connect("/v1/completions", body | {"echo": True}):
        wait_for(lambda: small.metric("dflash_running"))
        assert complete(small).status_code == 200
        wait_for(lambda: small.metric("dflash_generated_tokens_total") == generated + 1003)


def test_text_from_a_request_stays_text_in_the_log(small):
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"name": "f"}]}
    small.http.post("/v1/chat/completions", json=body | {"tool_choice": "\x1b[2J\nforged"})
    small.http.get("/%1B%0Aforged")
    wait_for(lambda: len(small.logged("forged")) == 2)
    assert not any("\x1b" in line or line.startswith("forged") for line in small.log)


def test_a_slow_template_holds_up_nobody(tmp_path):
    endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    template = f"{{% if messages[0].content == 'slow' %}}{endless}{{% endif %}}{CHAT_TEMPLATE}"
    target = write_speaker(tmp_path / "t.gguf", template, ["Hi", "<|im_end|>"])

    def ask(content):
        body = {"messages": [{"role": "user", "content": content}]}
        return server.http.post("/v1/chat/completions", json=body)

    with Server("--target", target) as server, ThreadPoolExecutor(1) as pool:
        slow = pool.submit(ask, "slow")
        wait_for(lambda: server.metric("dflash_waiting"))
        assert (ask("quick").status_code, slow.done()) == (200, False)
        assert slow.result().json()["error"]["message"].startswith("t.gguf: its chat template fail")


def test_sigterm_lets_answers_end(files):
    with Server("--target", files[0]) as server:
        options = {"model": "any", "prompt": "Hi", "max_tokens": 1500, "stream": True}
        stream = server.openai.completions.create(**options, extra_body={"ignore_eos": True})
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        assert [chunk.choices[0].finish_reason for chunk in stream] == [None] * 1499 + ["length"]
        assert server.process.wait(60) == 0


def test_an_idle_server_has_written_its_prompt_cache_before_it_is_killed(files, tmp_path):
    def answer(server):
        return server.openai.completions.create(
            model="any", prompt=some_tokens(300), max_tokens=9, temperature=0
        )

    flags = "--target", files[0], "--prompt-cache", tmp_path
    # So that the disk falls behind, and the idle server has to catch up.
    before = (
        "from dflash_gguf.runtime.core.prompt_cache import writer; writer._BACKLOG_BYTES = 0\n"
        "import time; write = writer.Folder.write\n"
        "writer.Folder.write = lambda *given: time.sleep(0.1) or write(*given)"
    )
    with Server(*flags, before=before) as server:
        first = answer(server)
        wait_for(lambda: list(tmp_path.glob("*/308-*")))
    with Server(*flags) as server:
        second = answer(server)
    assert second.choices[0].text == first.choices[0].text
    assert second.usage.prompt_tokens_details.cached_tokens == 299


def test_a_model_file_that_changes_fails_the_health_check_until_it_is_put_back(files, tmp_path):
    target = shutil.copy(files[0], tmp_path)
    with Server("--target", target) as server:
        os.utime(target, (0, 0))
        assert complete(server).status_code == 200
        with open(target, "ab") as file:  # noqa: PTH123
            file.write(b"more")
        assert [complete(server).status_code for _ in range(2)] == [503, 503]
        assert "has changed" in server.http.get("/health").json()["error"]["message"]
        shutil.copy(files[0], target)
        wait_for(lambda: server.http.get("/health").status_code == 200)
        assert complete(server).status_code == 200
