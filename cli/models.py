"""Loading what `--target` and `--draft` name."""

from typing import TYPE_CHECKING

from ..convert.named import Reporter, gguf_pair
from ..formats.errors import StrPath
from ..runtime.options import EngineArgs
from .options import Flags, setup_arguments
from .progress import progress_bar
from .terminal import note

if TYPE_CHECKING:
    from ..runtime.engine_core import EngineCore


def named_pair(target: StrPath, draft: StrPath | None) -> tuple[StrPath, StrPath | None]:
    """`gguf_pair`, showing which draft is chosen and how far a conversion is."""
    with progress_bar("Converting") as progress:
        return gguf_pair(target, draft, Reporter(note, progress))


def open_engine(flags: Flags, roomy: bool = False) -> "EngineCore":
    """The engine that a command's flags ask for."""
    from ..runtime.engine_core import EngineCore

    names = "chat_template_file", "prompt_cache", "prompt_cache_size"
    options: Flags = setup_arguments(flags) | {name: flags.get(name) for name in names}
    # A wrong flag should cost no download.
    EngineArgs(flags["target"], **options)
    pair = named_pair(flags["target"], flags["draft"])
    engine = EngineCore(EngineArgs(*pair, **options), roomy)
    if pair[1] is None and engine.scheduler.draft and flags.get("width") != 1:
        note("The draft is the model's own MTP head. --draft none turns it off.")
    return engine
