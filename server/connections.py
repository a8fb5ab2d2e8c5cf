"""Clients' connections: how many there may be, and how long the server waits on one."""

import asyncio
import contextlib
import resource
import socket
import time
from collections.abc import Callable
from typing import Any, cast

import psutil
from starlette.types import Scope
from uvicorn.protocols.http.h11_impl import H11Protocol

# Longer than clients keep an idle connection, or one may be closed as it is reused.
PATIENCE_SECONDS = 120
# A body that comes more slowly than this, in bytes a second, falls behind.
_LEAST_UPLOAD_RATE = 500
# A new connection has this long to send its request before it has to make way.
_GRACE_SECONDS = 0.5
_BACKLOG = 2048
_UNSENT_BYTES = 128 << 10
_PIPELINED_BYTES = 64 << 10


class Connection(H11Protocol):
    """uvicorn's connection, with a clock that runs only while the server waits on the client."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        # uvicorn copies this into each request's scope.
        self.app_state = {"connection": self}
        # `busy` while a request holds resources, and `answering` once all of its body has come.
        self.busy = self.answering = False
        # `lost` for any reason, and `dropped` if that was the server's doing.
        self.lost = self.dropped = False
        self._waiting_since = time.monotonic()

    @property
    def lag(self) -> float:
        """The seconds for which the client has owed a request, or has not read its answer."""
        if self.lost or (self.answering and not self.flow.write_paused):
            return 0.0
        return time.monotonic() - self._waiting_since

    def restart_clock(self) -> None:
        """The client has done its part so far."""
        self._waiting_since = time.monotonic()

    def credit_upload(self, size: int) -> None:
        """Each byte of a body buys time, so that a trickle does not count as progress."""
        self._waiting_since = min(time.monotonic(), self._waiting_since + size / _LEAST_UPLOAD_RATE)

    def drop(self) -> None:
        """Close at once, and discard what is unsent."""
        self.lost = self.dropped = True
        self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Each write waits for the last to leave, so an answer is sent when its request ends.
        transport.set_write_buffer_limits(0)
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost = True
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        # uvicorn would buffer any amount of pipelined requests. Past a limit, this one is the last.
        ahead = self.cycle and not (self.cycle.more_body or self.cycle.response_complete)
        if ahead and len(self.conn.trailing_data[0]) > _PIPELINED_BYTES:
            self.cycle.keep_alive = False
        else:
            super().data_received(data)

    def pause_writing(self) -> None:
        self.restart_clock()
        super().pause_writing()

    def _watch(self) -> None:
        if (left := PATIENCE_SECONDS - self.lag) > 0:
            self._timer = self.loop.call_later(left, self._watch)
        else:
            self.drop()


def connection_of(scope: Scope) -> Connection:
    """The one that a request came on."""
    return cast(Connection, scope["state"]["connection"])


def room_for_connections(wanted: int, spare: int) -> int:
    """How many fit beside `spare` other open files, once the soft limit has been raised."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    in_use = psutil.Process().num_fds()
    soft = max(soft, min(hard, in_use + wanted + spare))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    free = soft - in_use
    return min(wanted, max(free - spare, free // 2))


async def accept_connections(
    listener: socket.socket, connect: Callable[[], Connection], current: set[Any], most: int
) -> None:
    """Until cancelled. asyncio's own server would accept until no file is left to open."""
    listener.setblocking(False)
    listener.listen(_BACKLOG)
    while True:
        client = await _accept(listener)
        try:
            while len(current) >= most:
                await _make_way(current)
            # Else the kernel takes megabytes, and a slow reader looks like one that has stopped.
            with contextlib.suppress(OSError):
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
            await asyncio.get_running_loop().connect_accepted_socket(connect, client)
        except OSError:
            client.close()


async def _accept(listener: socket.socket) -> socket.socket:
    loop = asyncio.get_running_loop()
    while True:
        try:
            return listener.accept()[0]
        except BlockingIOError:
            # `sock_accept` logs a traceback if it is cancelled just as a client comes.
            readable = asyncio.Event()
            loop.add_reader(listener, readable.set)
            try:
                await readable.wait()
            finally:
                loop.remove_reader(listener)
        except OSError:
            await asyncio.sleep(0.05)


async def _make_way(current: set[Connection]) -> None:
    idle = max((c for c in current if not c.busy), key=lambda c: c.lag, default=None)
    if idle and idle.lag > _GRACE_SECONDS:
        idle.drop()
        await asyncio.sleep(0)
    else:
        await asyncio.sleep(0.05)
