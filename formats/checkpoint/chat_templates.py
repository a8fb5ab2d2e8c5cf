"""A checkpoint's chat templates, as GGUF keys."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

from gguf import Keys

from ..gguf.entries import Entry
from ..gguf.keys import STRING
from ..text import read_text
from .config import Config

_DEFAULT = "default"


def read_templates(folder: Path, settings: Config) -> dict[str, str]:
    """By name. As in transformers, any template file hides all that the settings hold."""
    main = folder / "chat_template.jinja"
    files = {_DEFAULT: main} if os.path.lexists(main) else {}
    others = sorted((folder / "additional_chat_templates").glob("*.jinja"))
    files |= {path.stem: path for path in others}
    if files:
        return {name: read_text(path) for name, path in files.items()}
    stated = settings.raw("chat_template")
    if isinstance(stated, list):
        items = settings.objects("chat_template")
        return {item.text("name"): item.text("template") for item in items}
    if isinstance(stated, dict):
        named = settings.section("chat_template")
        return {name: named.text(name) for name in named.names()}
    return {_DEFAULT: settings.text("chat_template", "")}


def template_entries(
    templates: Mapping[str, str], variables: Mapping[str, str]
) -> dict[str, Entry]:
    """`variables` are those that an engine would give a template otherwise than transformers."""
    texts = {
        re.sub(r"\W", "_", name[:80], flags=re.ASCII): _with_variables(text, variables)
        for name, text in templates.items()
        if name and text
    }
    entries = {}
    if default := texts.pop(_DEFAULT, None):
        entries[Keys.Tokenizer.CHAT_TEMPLATE] = Entry.of(STRING, default)
    for name, text in texts.items():
        entries[Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name)] = Entry.of(STRING, text)
    if texts:
        entries[Keys.Tokenizer.CHAT_TEMPLATES] = Entry.of(STRING, list(texts))
    return entries


def _with_variables(template: str, variables: Mapping[str, str]) -> str:
    """Engines render with `trim_blocks`, so these lines add no text."""
    words = set(re.findall(r"\w+", template, re.ASCII))
    lines = [
        f"{{% set {name} = {json.dumps(text, ensure_ascii=False)} %}}\n"
        for name, text in variables.items()
        if name in words and name.isidentifier() and name.endswith("_token")
    ]
    return "".join(lines) + template
