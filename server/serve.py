"""Running the server until a signal, and then draining it."""

import asyncio
import contextlib
import ctypes
import logging
import signal
import socket

import uvicorn

from ..formats.errors import DFlashError
from ..runtime.engine import Engine
from ..runtime.text.prompts import render
from .access import Access
from .app import build_app
from .errors import ApiError
from .service import Service

_log = logging.getLogger(__name__)
# Kubernetes kills a process 30 seconds after SIGTERM.
_DRAIN_SECONDS = 25
_M_MMAP_THRESHOLD = -3


class _Server(uvicorn.Server):
    """Requests that outlast the drain end with an error that their clients can read."""

    def __init__(self, service: Service, access: Access) -> None:
        config = uvicorn.Config(
            build_app(service, access),
            log_config=None,
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            # Longer than clients keep a connection, or one may be closed as it is reused.
            timeout_keep_alive=120,
            timeout_graceful_shutdown=_DRAIN_SECONDS + 3,
        )
        super().__init__(config)
        self._service = service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        _log.info("stopping once the requests in progress have ended")
        error = ApiError(503, "The server is shutting down.")
        asyncio.get_running_loop().call_later(_DRAIN_SECONDS, self._service.fail_all, error)
        await super().shutdown(sockets)


def serve(engine: Engine, listener: socket.socket, access: Access, queue: int) -> None:
    """Return after SIGTERM. Ctrl-C drains too, and a second one does not wait."""
    # A ggml graph reserves megabytes that it hardly touches. Left to itself, glibc moves such
    # blocks into the heap, which then grows by fragmentation as a draft's graphs are rebuilt.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 128 << 10)
    # uvicorn raises the signal again once it has drained.
    signal.signal(signal.SIGTERM, lambda *_: None)
    asyncio.run(_serve(engine, listener, access, queue))


async def _serve(engine: Engine, listener: socket.socket, access: Access, queue: int) -> None:
    service = Service(engine, queue)
    with contextlib.suppress(DFlashError):
        # Starts the sandbox and scans the vocabulary, which the first callers would wait for.
        render(service.target, [{"role": "user", "content": "Hello"}], quote=True)
    host, port = listener.getsockname()[:2]
    _log.info(
        "serving %r at http://%s:%d", service.name, f"[{host}]" if ":" in host else host, port
    )
    try:
        await _Server(service, access).serve([listener])
    finally:
        service.driver.stop()
