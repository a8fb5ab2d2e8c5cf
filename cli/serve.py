"""`dflash-gguf serve`."""

import logging
from typing import Any

import click

from ..formats.errors import DFlashError, warn
from ..runtime.options import MAX_PARALLEL
from .inputs import claims_stdin
from .listening import host_option, is_loopback, listen, port_option
from .models import open_engine
from .options import file_flags, generation_options, parallel_option, request_arguments


@click.command("serve")
@generation_options(show_defaults=False)
@host_option
@port_option(8080)
@click.option(
    "--api-key", envvar="DFLASH_GGUF_API_KEY", show_envvar=True, help="Ask clients for this key."
)
@click.option(
    "--allow-origin",
    "origins",
    multiple=True,
    metavar="URL",
    help="Let web pages from here call it, or * for all. Repeatable.",
)
@parallel_option
@click.option(
    "--conversations",
    type=int,
    metavar="N",
    help="How many conversations stay cached between turns.  [default: twice --parallel]",
)
@click.option(
    "--queue",
    type=click.IntRange(0),
    default=64,
    show_default=True,
    metavar="N",
    help="Generations that may wait. More get status 429.",
)
@click.option(
    "--alias", metavar="NAME", help="The model's name in answers.  [default: its file's name]"
)
@click.option(
    "--cache-prompt/--no-cache-prompt", default=None, help="Whether a prompt may reuse cached text."
)
def command(
    host: str, port: int, api_key: str | None, origins: tuple[str, ...], queue: int, **flags: Any
) -> None:
    """Answer over HTTP, with the APIs of OpenAI and Anthropic.

    The flags that shape an answer are defaults, which a request can override. Where neither says
    how to sample, the GGUF does, or else llama-server's defaults hold.
    """
    claims_stdin(file_flags(flags))
    options = request_arguments(flags)
    if api_key is not None and not (api_key.isascii() and api_key.split() == [api_key]):
        raise DFlashError("--api-key", "it is empty, or not one word of ASCII", "Give another.")
    if flags["conversations"] is None:
        flags["conversations"] = min(2 * flags["parallel"], MAX_PARALLEL)
    with listen(host, port) as listener:
        if not (api_key or is_loopback(listener)):
            warn(f"anyone who can reach {host} can use this server; set --api-key")

        from ..server.access import Access
        from ..server.defaults import Defaults
        from ..server.serve import serve

        logging.basicConfig(
            format="%(asctime)s %(message)s", datefmt="%F %T", level=logging.WARNING
        )
        logging.getLogger("dflash_gguf").setLevel(logging.INFO)
        access = Access(api_key, tuple(origin.rstrip("/") for origin in origins))
        with open_engine(flags, roomy=True) as engine:
            defaults = Defaults(engine.target, options, flags["system"])
            serve(engine, defaults, listener, access, queue, flags["alias"])
