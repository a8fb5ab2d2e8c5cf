"""Editing generated checkpoints, and reading converted files back."""

import json

import pytest
from safetensors.numpy import load_file, save_file

from dflash_gguf.formats.errors import DFlashError
from dflash_gguf.formats.gguf.weights import Weight

from .sound import open_draft

DROP = object()


def changed(config, **changes):
    """A copy with `changes`; `DROP` removes a key, and a dict is merged into a dict."""
    result = dict(config)
    for key, value in changes.items():
        if value is DROP:
            result.pop(key, None)
        elif isinstance(value, dict):
            result[key] = changed(result.get(key) or {}, **value)
        else:
            result[key] = value
    return result


def edit_json(path, **changes):
    """As `changed`, on a file that need not exist."""
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(changed(content, **changes)))


def edit_config(folder, **changes):
    edit_json(folder / "config.json", **changes)
    return folder


def edit_tensors(folder, edit):
    """Store `edit(tensors)` in place of the tensors."""
    path = folder / "model.safetensors"
    save_file(edit({name: t.copy() for name, t in load_file(path).items()}), path)
    return folder


def stored(path):
    """The tensors of a draft GGUF, by role."""
    return {role: Weight.stored(info) for role, info in open_draft(path).tensors.items()}


def raw(weights):
    """Each weight's type, shape and bytes."""
    return {key: (w.type, w.shape, w.read(0, w.shape[0]).tobytes()) for key, w in weights.items()}


def refused(message):
    return pytest.raises(DFlashError, match=message)
