"""Sending a run's answer to its client, and noticing when that has left."""

import asyncio
import contextlib
import json
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .errors import ApiError
from .exchange import Exchange
from .service import Run

_KEEP_ALIVE_SECONDS = 10


def json_response(data: object, status: int = 200) -> Response:
    """In ASCII, since a model can write an escape for half a character."""
    headers = {"Retry-After": "1"} if status == 429 else None
    return Response(json.dumps(data), status, headers, "application/json")


def error_response(path: str, error: ApiError) -> Response:
    """In the form of the API at `path`."""
    body = error.for_anthropic() if path.startswith("/v1/messages") else error.for_openai()
    return json_response(body, error.status)


class Reply(Response):
    """A client that reads slowly holds up only this: its chunks wait in the run's queue."""

    def __init__(self, exchange: Exchange[Any], run: Run) -> None:
        super().__init__()
        self._exchange, self._run = exchange, run
        exchange.generations = run.generations

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so all that can still arrive is a disconnect.
        left = asyncio.ensure_future(receive())
        left.add_done_callback(lambda _: self._run.abort())
        try:
            with contextlib.suppress(OSError):
                if self._exchange.body.stream:
                    await self._stream(send)
                else:
                    await (await self._whole(scope["path"]))(scope, receive, send)
        finally:
            left.cancel()

    async def _whole(self, path: str) -> Response:
        while await self._run.items.get():
            pass
        if self._run.error:
            return error_response(path, self._run.error)
        # Logprobs can make it large.
        return await asyncio.to_thread(lambda: json_response(self._exchange.whole()))

    async def _stream(self, send: Send) -> None:
        headers = [
            (b"content-type", b"text/event-stream"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        events, more = self._exchange.opening(), True
        while more:
            await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
            events, more = await self._next_events()
        await send({"type": "http.response.body", "body": events.encode()})

    async def _next_events(self) -> tuple[str, bool]:
        """Those of all the chunks that have come, and whether more will follow."""
        exchange, items = self._exchange, self._run.items
        events = ""
        try:
            async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                while entry := await items.get():
                    generation, item = entry
                    if isinstance(item, ApiError):
                        return events + exchange.failure(item), False
                    events += exchange.events(generation, item)
                    if events and items.empty():
                        return events, True
        except TimeoutError:
            return exchange.keep_alive(), True
        return events + exchange.closing(), False
