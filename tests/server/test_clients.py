"""One client cannot read another's text, or take the server for itself."""

import pytest

from support.server import wait_for

OWNERS = {
    "cache_salt": lambda name: name,
    "user": lambda name: name,
    "safety_identifier": lambda name: name,
    "metadata": lambda name: {"user_id": name},
}


def cached(server, text, path="/v1/chat/completions", **fields):
    messages = [{"role": "user", "content": text}]
    body = {"messages": messages, "input": messages, "prompt": text, "max_output_tokens": 1}
    before = server.metric("dflash_cached_tokens_total")
    server.http.post(path, json=body | {"max_tokens": 1} | fields).raise_for_status()
    return server.metric("dflash_cached_tokens_total") - before


def test_the_right_digit_of_a_pin_looks_like_any_other(server):
    cached(server, "My PIN is 739184. " * 9)
    assert len({cached(server, f"My PIN is {digit}") for digit in "0178"}) == 1


@pytest.mark.parametrize("field", OWNERS)
@pytest.mark.parametrize("route", ["chat/completions", "completions", "responses", "messages"])
def test_owners_share_nothing(route, field, server):
    alice, bob = ({field: OWNERS[field](f"{name} on {route}")} for name in ("alice", "bob"))
    reused = [cached(server, "Hello " * 30, f"/v1/{route}", **own) for own in (alice, bob, alice)]
    assert reused[:2] == [0, 0]
    assert reused[2] > 60


def test_many_choices_leave_a_slot_for_the_next_client(server):
    with server.connect("/v1/completions", {"prompt": "a", "n": 16, "max_tokens": 1000}):
        wait_for(lambda: server.metric("dflash_running") >= 3)
        assert server.metric("dflash_running") == 3
        cached(server, "Hello")
        assert server.metric("dflash_waiting") > 4
    wait_for(lambda: server.metric("dflash_running") + server.metric("dflash_waiting") == 0)
