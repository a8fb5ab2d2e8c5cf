"""What silent, stalled and greedy clients can make the server hold. Slow ones are still served."""

import contextlib
import http.client
import json
import select
import signal
import time

import psutil
import pytest
from pydantic import ValidationError

from dflash_gguf.server.chat import Chat
from dflash_gguf.server.completions import Completion
from dflash_gguf.server.messages import Messages
from dflash_gguf.server.responses import Responses
from support.server import Server, request_head, wait_for

ROUTE = "/v1/completions"
SHORT = {"prompt": "Hi", "max_tokens": 3}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
# About a megabyte of answer, more than the sockets hold.
LARGE = {"prompt": [65] * 1500, "echo": True, "logprobs": 20, "max_tokens": 1}
ENDLESS = {"prompt": "Hi", "max_tokens": 60_000, "ignore_eos": True}
# These servers close idle connections early.
NO_REUSE = {"Connection": "close"}
LIMITS = "from dflash_gguf.server import connections, limits\n"


@pytest.fixture(scope="module")
def crowded(files):
    """It has few files and small budgets, and stalled clients soon make way."""
    before = LIMITS + (
        "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))\n"
        "limits._STALLED_SECONDS = connections._GRACE_SECONDS = 0.2\n"
        "limits._BODY_BYTES_A_GENERATION, limits._LOGPROBS = 1 << 16, 100_000"
    )
    with Server("--target", files[0], "--parallel", 1, "--queue", 3, before=before) as running:
        running.http.headers.update(NO_REUSE)
        yield running


@pytest.fixture(scope="module")
def impatient(files):
    before = LIMITS + "connections.PATIENCE_SECONDS = 1"
    with Server("--target", files[0], "--context", 65536, before=before) as running:
        running.http.headers.update(NO_REUSE)
        yield running


@pytest.fixture
def clients():
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


def status(server, body=SHORT, path=ROUTE):
    """On a new connection."""
    with server.connect(path, body) as client:
        return response_on(client).status


def response_on(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    return response


def is_closed(client):
    with contextlib.suppress(ConnectionError):
        return bool(select.select([client], [], [], 0)[0]) and not client.recv(1 << 20)
    return True


def is_idle(server):
    return server.metric("dflash_running") + server.metric("dflash_waiting") == 0


@pytest.mark.parametrize(
    "sent",
    [b"", b"GET /hea", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n", request_head(ROUTE, 9)],
    ids=["nothing", "half a head", "a whole request", "no body"],
)
def test_quiet_connections_make_way_at_the_limit_of_open_files(sent, crowded, clients):
    for _ in range(80):
        clients(crowded.send(sent))
    health = clients(crowded.send(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"))
    assert response_on(health).status == 200
    wait_for(lambda: status(crowded, CHAT | {"regex": "[a-z]+"}, "/v1/chat/completions") == 200)
    assert not crowded.logged("open files")


def test_a_sandbox_can_start_at_the_limit_of_open_files(crowded, clients):
    for _ in range(80):
        clients(crowded.send())
    for child in psutil.Process(crowded.process.pid).children():
        child.kill()
        wait_for(lambda child=child: child.status() == psutil.STATUS_ZOMBIE)
    assert status(crowded, CHAT, "/v1/chat/completions") == 200


def test_stalled_uploads_share_one_bound_and_make_way(crowded, clients):
    size = 3 << 19
    upload = request_head(ROUTE, size) + b" " * (size - 1)
    uploads = [clients(crowded.send(upload)) for _ in range(5)]
    # Two fit. The others are refused, or take the place of one that has stalled.
    wait_for(lambda: len(select.select(uploads, [], [], 0)[0]) >= 3)
    assert status(crowded) == 200
    wait_for(lambda: status(crowded, SHORT | {"padding": " " * (3 << 20)}) == 200)
    wait_for(lambda: len(select.select(uploads, [], [], 0)[0]) == 5)


def test_pipelined_requests_are_answered_but_not_hoarded(crowded):
    request = request_head(ROUTE, 2) + b"{}"
    with crowded.send(request * 3) as client:
        answers = b""
        while answers.count(b"HTTP/1.1 400") < 3:
            answers += (part := client.recv(4096))
            assert part
    with crowded.send() as client, pytest.raises(ConnectionError):
        client.sendall(request * (1 << 20))


def test_a_body_counts_by_its_values_too(crowded):
    assert status(crowded, SHORT | {"padding": "0 " * 20_000}) == 200
    assert status(crowded, SHORT | {"padding": [0] * 20_000}) == 400


@pytest.mark.parametrize("stream", [False, True])
def test_unread_answers_keep_their_places_until_others_need_them(stream, crowded, clients):
    dropped = len(crowded.logged(" 408 length"))
    unread = clients(crowded.connect(ROUTE, LARGE | {"stream": stream, "n": 2}))
    wait_for(lambda: select.select([unread], [], [], 0)[0] and is_idle(crowded))
    assert status(crowded, SHORT | {"n": 2}) == 200
    wait_for(lambda: status(crowded, SHORT | {"n": 3}) == 200)
    wait_for(lambda: len(crowded.logged(" 408 length")) == dropped + 1)
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        response_on(unread).read()


def test_logprobs_have_a_bound(crowded):
    assert status(crowded, LARGE | {"prompt": [LARGE["prompt"]] * 2, "n": 2}) == 400
    # Its prompts just fit, so its answers do not.
    growing = LARGE | {"prompt": [65] * 1190, "n": 4, "max_tokens": 50, "ignore_eos": True}
    assert status(crowded, growing) == 400
    assert status(crowded, LARGE) == 200


def test_an_error_does_not_repeat_a_huge_field(crowded):
    body = CHAT | {"tools": [{"name": "f"}], "tool_choice": "x" * 1_000_000}
    with crowded.connect("/v1/chat/completions", body) as client:
        response = response_on(client)
        assert (response.status, len(response.read()) < 3000) == (400, True)


@pytest.mark.parametrize("api", [Chat, Completion, Messages, Responses])
def test_the_check_of_a_list_ends_at_its_first_fault(api):
    body = dict.fromkeys(["messages", "prompt", "input", "tools", "system"], [None] * 1000)
    with pytest.raises(ValidationError) as caught:
        api(json.dumps(body).encode(), "name", None)
    assert caught.value.error_count() < 10


def test_a_trickle_is_closed_like_silence(impatient, clients):
    silent = clients(impatient.send())
    unread = clients(impatient.connect(ROUTE, LARGE))
    heads = b"GET /health HTTP/1.1\r\nX: ", request_head(ROUTE, 1 << 20)
    trickles = [clients(impatient.send(head)) for head in heads]

    def all_closed():
        for client in trickles:
            with contextlib.suppress(ConnectionError):
                client.send(b"x")
        return all(map(is_closed, [silent, *trickles]))

    wait_for(all_closed)
    wait_for(lambda: impatient.logged(" 408 The client") and impatient.logged(" 408 length"))
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        response_on(unread).read()


def test_slow_clients_and_long_generations_are_not_cut(impatient, clients):
    long = clients(impatient.connect(ROUTE, ENDLESS))
    reader = response_on(clients(impatient.connect(ROUTE, LARGE | {"n": 3})))
    body = json.dumps(SHORT).encode().ljust(30 * 200)
    uploader, answer = clients(impatient.send(request_head(ROUTE, len(body)))), b""
    for start in range(0, len(body), 200):
        uploader.sendall(body[start : start + 200])
        answer += reader.read(40_000)
        time.sleep(0.05)
    assert len(rest := reader.read()) > 500_000
    assert len(json.loads(answer + rest)["choices"]) == 3
    assert response_on(uploader).status == 200
    assert not is_closed(long)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["upload", "preparing", "scoring", "decoding", "sending"])
def test_a_client_that_leaves_gets_one_line(stage, stream, impatient):
    route, scored = "/completions", LARGE | {"prompt": [[65] * 9000] * 8, "logprobs": 1}
    body = {"decoding": ENDLESS, "sending": LARGE}.get(stage, scored) | {"stream": stream}
    data, before = json.dumps(body).encode(), len(impatient.logged(f" {route} "))
    sent = data[:-1] if stage == "upload" else data
    wait_for(lambda: is_idle(impatient))
    with impatient.send(request_head(route, len(data)) + sent) as client:
        if stage in ("scoring", "decoding"):
            wait_for(lambda: impatient.metric("dflash_running"))
        elif stage == "sending":
            response_on(client).read(1000)
    wait_for(lambda: len(impatient.logged(f" {route} ")) > before and is_idle(impatient))
    assert [line.split()[3] for line in impatient.logged(f" {route} ")[before:]] == ["499"]
    assert not impatient.logged("Traceback")


def test_stalled_clients_do_not_spoil_a_shutdown(files, clients):
    before = "from dflash_gguf.server import serve; serve._DRAIN_SECONDS = -1.5"
    with Server("--target", files[0], before=before) as server:
        clients(server.send(request_head(ROUTE, 9)))
        response_on(clients(server.connect(ROUTE, LARGE)))
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        wait_for(lambda: len(server.logged(" 408 ")) == 2)
