"""`dflash-gguf worker`."""

import signal

import click

from ..formats.errors import DFlashError, warn
from ..runtime.options import EngineConfig
from .listening import host_option, is_loopback, listen, port_option
from .options import device_option, threads_option


@click.command("worker")
@host_option
@port_option(50052)
@threads_option
@device_option
def command(host: str, port: int, threads: int | None, devices: tuple[str, ...]) -> None:
    """Lend this machine to another's --rpc.

    This is ggml's RPC server. It has no authentication, so keep it on a network that you trust.
    """
    config = EngineConfig(threads=threads, devices=devices)
    if ":" in host:
        raise DFlashError("--host", "ggml's RPC server has no IPv6", "Give an IPv4 address.")
    # ggml takes only a numeric address, and says nothing of why it cannot listen.
    with listen(host, port) as listener:
        address = "{}:{}".format(*listener.getsockname())
        if not is_loopback(listener):
            warn(f"anyone who can reach {address} can run code on this machine")

    from ..runtime.loading.devices import run_worker, worker_devices

    names = worker_devices(config)
    # Python would not get to handle it while ggml serves.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    click.echo(f"lending {', '.join(names)} at {address}", err=True)
    run_worker(address, names, config)
