"""The licence and base model that a checkpoint's README states, as GGUF keys."""

import re
from pathlib import Path

from gguf import Keys

from ..errors import DFlashError, warn
from ..gguf.entries import Entry
from ..gguf.keys import STRING, U32
from ..hub.model_ref import REPO
from ..layout import CARD_FILE
from ..text import read_text

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_LICENCE_KEYS = {
    "license": Keys.General.LICENSE,
    "license_name": Keys.General.LICENSE_NAME,
    "license_link": Keys.General.LICENSE_LINK,
}


def card_entries(folder: Path, base_model: str | None = None) -> dict[str, Entry]:
    """The keys that llama.cpp's converter writes. `base_model` serves if the card names none."""
    card = _front_matter(folder / CARD_FILE)
    texts = {key: ",".join(_strings(card.get(name))) for name, key in _LICENCE_KEYS.items()}
    # A trainer may have left its own path here, which is nobody else's business.
    named = _strings(card.get("base_model") or base_model)
    bases = [name for name in named if re.fullmatch(REPO, name)]
    for index, repo in enumerate(bases):
        owner, name = repo.split("/")
        texts[Keys.General.BASE_MODEL_NAME.format(id=index)] = name
        texts[Keys.General.BASE_MODEL_ORGANIZATION.format(id=index)] = owner
        texts[Keys.General.BASE_MODEL_REPO_URL.format(id=index)] = f"https://huggingface.co/{repo}"
    entries = {key: Entry(STRING, text) for key, text in texts.items() if text}
    return entries | ({Keys.General.BASE_MODEL_COUNT: Entry(U32, len(bases))} if bases else {})


def _front_matter(path: Path) -> dict[object, object]:
    try:
        found = _FRONT_MATTER.match(read_text(path))
    except DFlashError:
        return {}  # most checkpoints have no card
    if not found:
        return {}
    import yaml

    try:
        # This loader makes only strings, lists and dicts.
        card = yaml.load(found[1], yaml.BaseLoader)
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError):
        warn(f"{path}: its front matter is not valid YAML, so the file gets no licence from it")
        return {}
    return card if isinstance(card, dict) else {}


def _strings(value: object) -> list[str]:
    items = value if isinstance(value, list) else [value]
    texts = (item for item in items if isinstance(item, str) and item.isprintable())
    return [text for text in dict.fromkeys(texts) if text.lower() not in ("null", "~")]
