"""Running the server until a signal, and then draining it."""

import asyncio
import logging
import signal
import socket
from functools import partial
from typing import cast

import uvicorn

from ..runtime.engine_core import EngineCore
from .access import Access
from .app import build_app
from .connections import PATIENCE_SECONDS, Connection, accept_connections, room_for_connections
from .defaults import Defaults
from .errors import ApiError
from .service import MAX_PREPARING, Service

_log = logging.getLogger(__name__)
# Kubernetes kills a process 30 seconds after SIGTERM.
_DRAIN_SECONDS = 25
# Connections beside those of the generations, for uploads and for clients between requests.
_OTHER_CONNECTIONS = 512
# The files that are open while a sandbox process starts.
_FILES_A_SANDBOX = 7


class _Server(uvicorn.Server):
    """Requests that outlast the drain end with an error that their clients can read."""

    def __init__(
        self, service: Service, access: Access, listener: socket.socket, most: int
    ) -> None:
        config = uvicorn.Config(
            build_app(service, access),
            log_config=None,
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=PATIENCE_SECONDS,
            timeout_graceful_shutdown=_DRAIN_SECONDS + 3,
        )
        super().__init__(config)
        self._service, self._listener, self._most = service, listener, most

    async def main_loop(self) -> None:
        state = self.server_state
        connect = partial(Connection, config=self.config, server_state=state, app_state={})
        async with asyncio.TaskGroup() as tasks:
            accepting = tasks.create_task(
                accept_connections(self._listener, connect, state.connections, self._most)
            )
            await super().main_loop()
            accepting.cancel()
        self._listener.close()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        _log.info("stopping once the requests in progress have ended")
        loop, error = asyncio.get_running_loop(), ApiError(503, "The server is shutting down.")
        loop.call_later(_DRAIN_SECONDS, self._service.fail_all, error)
        loop.call_later(_DRAIN_SECONDS + 2, self._drop_all)
        await super().shutdown(sockets)

    def _drop_all(self) -> None:
        """Else uvicorn would cancel the requests of stalled clients, with a traceback for each."""
        for connection in list(self.server_state.connections):
            cast(Connection, connection).drop()


def serve(
    engine: EngineCore,
    defaults: Defaults,
    listener: socket.socket,
    access: Access,
    queue: int,
    alias: str | None,
) -> None:
    """Return after SIGTERM. Ctrl-C drains too, and a second one does not wait."""
    # uvicorn raises the signal again once it has drained.
    signal.signal(signal.SIGTERM, lambda *_: None)
    asyncio.run(_serve(engine, defaults, listener, access, queue, alias))


async def _serve(
    engine: EngineCore,
    defaults: Defaults,
    listener: socket.socket,
    access: Access,
    queue: int,
    alias: str | None,
) -> None:
    wanted = 2 * (engine.target.parallel + queue) + _OTHER_CONNECTIONS
    connections = room_for_connections(wanted, spare=MAX_PREPARING * _FILES_A_SANDBOX)
    service = Service(engine, defaults, queue, connections, alias)
    host, port = listener.getsockname()[:2]
    where = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    draft = f"the draft {service.draft_name!r}" if service.draft_name else "no draft"
    setup = f"with a context of {service.target.size} tokens and {draft}"
    _log.info("serving %r %s at %s", service.name, setup, where)
    try:
        await _Server(service, access, listener, connections).serve(sockets=[])
    finally:
        service.driver.stop()
