"""Sending a run's answer to its client, and noticing when that has left."""

import asyncio
import json
import operator
from collections.abc import Callable
from typing import Any

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from .errors import ApiError, internal_error
from .exchange import Exchange
from .generation import Item
from .service import RequestState

_KEEP_ALIVE_SECONDS = 10
_SLICE_BYTES = 16 << 10


def json_response(data: object, status: int = 200) -> Response:
    """In ASCII, since a model can write an escape for half a character.

    A function in `data` stands for its result, which is made only while it is written.
    """
    headers = {"Retry-After": "1"} if status == 429 else None
    return Response(json.dumps(data, default=operator.call), status, headers, "application/json")


def error_response(path: str, error: ApiError) -> Response:
    """In the form of the API at `path`."""
    body = error.for_anthropic() if path.startswith("/v1/messages") else error.for_openai()
    return json_response(body, error.status)


class InSlices(Response):
    """A response whose request lasts, and counts against the limits, until all of it has left."""

    def __init__(self, whole: Response) -> None:
        super().__init__(whole.body, whole.status_code, whole.headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send(_start(self.status_code, self.raw_headers))
        await _write(send, bytes(self.body))
        await send({"type": "http.response.body"})


class Reply(Response):
    """A client that reads slowly holds up only this: its chunks wait in the run's queue."""

    def __init__(self, exchange: Exchange[Any], run: RequestState, log: Callable[[], None]) -> None:
        super().__init__()
        self._exchange, self._run, self._log = exchange, run, log
        self._run_ended = False
        exchange.generations = run.generations

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so all that can still arrive is a disconnect.
        left = asyncio.ensure_future(receive())
        left.add_done_callback(lambda _: self._run.abort())
        try:
            if self._exchange.body.stream:
                await self._stream(send)
            else:
                await self._whole(scope["path"], send)
            # This waits until the rest has left.
            await send({"type": "http.response.body"})
            self._log()
        except Exception:
            # Else its chunks would still be held, for a request that has ended.
            self._run.fail(internal_error())
            raise
        finally:
            left.cancel()

    async def _whole(self, path: str, send: Send) -> None:
        await self._wait_for_the_end()
        if self._run.connection.lost:
            return
        if self._run.error:
            response = error_response(path, self._run.error)
        else:
            # Logprobs can make it large.
            response = await asyncio.to_thread(lambda: json_response(self._exchange.whole()))
        await send(_start(response.status_code, response.raw_headers))
        await _write(send, bytes(response.body))

    async def _stream(self, send: Send) -> None:
        headers = [
            (b"content-type", b"text/event-stream"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
        ]
        await send(_start(200, headers))
        await _write(send, self._exchange.opening().encode())
        more = True
        while more and not self._run.connection.lost:
            events, more = await self._next_events()
            await _write(send, events.encode())
        await self._wait_for_the_end()

    async def _next_events(self) -> tuple[str, bool]:
        """Those of the chunks that have come, up to a slice, and whether more will follow."""
        exchange, events = self._exchange, ""
        deadline = asyncio.get_running_loop().time() + _KEEP_ALIVE_SECONDS
        while not events or (len(events) < _SLICE_BYTES and not self._run.items.empty()):
            try:
                async with asyncio.timeout_at(deadline):
                    entry = await self._next_item()
            except TimeoutError:
                return exchange.keep_alive(), True
            if entry is None:
                return events + exchange.closing(), False
            generation, item = entry
            if isinstance(item, ApiError):
                return events + exchange.failure(item), False
            if self._run.connection.lost:
                return "", False
            if generation.sequence.prompt_scores:
                # The first chunk brings the logprobs of the whole prompt.
                events += await asyncio.to_thread(exchange.events, generation, item)
            else:
                events += exchange.events(generation, item)
        return events, True

    async def _next_item(self) -> Item | None:
        entry = await self._run.items.get()
        self._run_ended = entry is None
        return entry

    async def _wait_for_the_end(self) -> None:
        while not self._run_ended:
            await self._next_item()


async def _write(send: Send, data: bytes) -> None:
    """In slices, each of which shows that the client is still reading."""
    for start in range(0, len(data), _SLICE_BYTES):
        # `send` lets other requests run only if it has to wait.
        await asyncio.sleep(0)
        body = data[start : start + _SLICE_BYTES]
        await send({"type": "http.response.body", "body": body, "more_body": True})


def _start(status: int, headers: list[tuple[bytes, bytes]]) -> Message:
    return {"type": "http.response.start", "status": status, "headers": headers}
