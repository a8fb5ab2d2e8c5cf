"""The address that `serve` or `worker` listens on."""

import ipaddress
import socket
from collections.abc import Callable
from typing import Any

import click

from ..formats.errors import DFlashError

host_option = click.option(
    "--host", default="127.0.0.1", show_default=True, help="The address to listen on."
)


def port_option(default: int) -> Callable[[Any], Any]:
    """`--port`, where 0 takes any free one."""
    kind, help = click.IntRange(0, 65535), "0 takes a free one."
    return click.option("--port", type=kind, default=default, show_default=True, help=help)


def listen(host: str, port: int) -> socket.socket:
    """A listening socket, or one clear error."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        fix = "Choose another --host or --port."
        raise DFlashError(f"{host}:{port}", f"cannot listen there ({error})", fix) from None
    # Connections inherit it, so a token is sent at once.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def is_loopback(listener: socket.socket) -> bool:
    """Whether only this machine can reach it."""
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback
