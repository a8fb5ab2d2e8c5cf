"""The keys that nothing here read. In a draft's own tables they stop the conversion."""

from ...draft.spec import DraftSpec
from ...errors import warn
from ..config import Config
from .harmless import HARMLESS, HARMLESS_AT_TOP_LEVEL

# A trainer fills these with the draft's settings alone. The top level and the backbone's config
# also hold whatever transformers and the target's config brought along.
DRAFT_TABLES = ("dspark_config", "dflash_config", "spec_config")
_LAYER_TABLES = ("attention_config", "ffn_config", "residual_config", "draft_residual")


def check_unread_keys(config: Config, spec: DraftSpec, *, allow: bool) -> None:
    """Call this once all is read. With `allow`, any unknown key only gets a warning."""
    unread = {table: config.section(table).unread() for table in DRAFT_TABLES + _LAYER_TABLES}
    others = set(config.unread()) - HARMLESS_AT_TOP_LEVEL.union(*unread.values())
    idle = _idle_keys(config, spec)
    nested = [f"{table}.{key}" for table in unread for key in unread[table] if key not in idle]
    if nested and not allow:
        cause = f"it has unknown keys that may change what the draft computes: {_listed(nested)}"
        raise config.error(cause, "If they change nothing, convert it with --allow-unknown-keys.")
    if unknown := nested + sorted(others - idle):
        warn(f"{config.path}: unknown keys were ignored: {_listed(unknown)}")


def _idle_keys(config: Config, spec: DraftSpec) -> frozenset[str]:
    """The keys that say nothing new about this draft: some always, and some if they agree."""
    agreeing = {
        "swa_window_size": config.raw("use_swa") is False,
        "sliding_window": config.raw("use_sliding_window") is False
        or any(layer.window for layer in spec.layers),
        "shift_label": spec.sample_from_anchor or not config.raw("shift_label"),
    }
    return HARMLESS | {key for key, agrees in agreeing.items() if agrees}


def _listed(keys: list[str]) -> str:
    return ", ".join(key[:80] for key in keys[:20])
