import asyncio
from types import SimpleNamespace

from dflash_gguf import Chunk
from dflash_gguf.server.messages import Messages
from dflash_gguf.server.reply import Reply
from dflash_gguf.server.service import RequestState


def test_a_stream_is_kept_alive_while_a_tool_call_is_held_back(monkeypatch):
    monkeypatch.setattr("dflash_gguf.server.reply._KEEP_ALIVE_SECONDS", 0.05)
    generation = SimpleNamespace(prompt=[1], sequence=SimpleNamespace(prompt_scores=[]))
    run, sent = RequestState(SimpleNamespace(lost=False), [generation]), []

    async def send(message):
        sent.append(message.get("body", b""))

    async def stream_until_a_ping():
        reply = Reply(Messages(b'{"messages": [], "stream": true}', "name", None), run, None)
        task = asyncio.create_task(reply({}, asyncio.Event().wait, send))
        while b"ping" not in b"".join(sent):
            run.items.put_nowait((generation, Chunk("held", 1)))
            await asyncio.sleep(0.001)
        task.cancel()

    asyncio.run(asyncio.wait_for(stream_until_a_ping(), 20))
    assert [body.split(b"\n")[0] for body in sent[1:3]] == [b"event: message_start", b"event: ping"]
