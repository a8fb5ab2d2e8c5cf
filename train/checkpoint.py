"""The trained draft as a checkpoint in z-lab's layout."""

import json
from collections.abc import Mapping

import safetensors.torch
import torch
from torch import Tensor

from ..formats.checkpoint.draft import open_checkpoint
from ..formats.checkpoint.schemas.names import name_of
from ..formats.gguf.weights import Weight
from .folder import Folder
from .model import Weights


def write_checkpoint(folder: Folder, weights: Weights) -> None:
    """The config goes last, since it is what makes a folder a checkpoint."""
    tensors = {name_of(role): w.to("cpu", torch.bfloat16) for role, w in weights.items()}
    folder.write(folder.weights_path, safetensors.torch.save(tensors, {"format": "pt"}))
    folder.write(folder.config_path, json.dumps(folder.run.config, indent=2).encode() + b"\n")


def read_checkpoint(folder: Folder) -> Weights | None:
    """The weights by role, if some have been written."""
    return (
        as_tensors(open_checkpoint(folder.path.absolute()).weights)
        if folder.has_checkpoint
        else None
    )


def as_tensors(weights: Mapping[str, Weight]) -> dict[str, Tensor]:
    """In float32."""
    return {role: torch.tensor(weight.array()) for role, weight in weights.items()}
