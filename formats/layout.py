"""The files of a transformers checkpoint, and where one lies."""

import re
from dataclasses import dataclass
from pathlib import Path

CONFIG_FILE = "config.json"
CARD_FILE = "README.md"
ADAPTER_CONFIG = "adapter_config.json"
MASK_FILE = "mask_embedding.pt"
SAFETENSORS = ".safetensors"
PICKLES = (".bin", ".pt", ".pth")
# What trainers leave beside the weights.
TRAINING_STATE = re.compile(r"optimizer|rng_state|scaler|scheduler|training_")
TEMPLATES = "additional_chat_templates"
DESCRIPTIONS = (".json", ".jinja")
WEIGHTS = (SAFETENSORS, *PICKLES)


@dataclass(frozen=True)
class Location:
    """A checkpoint on disk. `name` and `revision` say where it came from, without a local path."""

    folder: Path
    config: Path
    # The weight file or index that the user named, if any.
    weights: Path | None
    name: str
    revision: str | None

    @property
    def model_name(self) -> str:
        """`name` without its owner, fit for a file name."""
        return self.name.split("/", 1)[-1].replace("/", "-")

    def model_files(self) -> tuple[Path, ...]:
        """The files of the checkpoint, which no output may replace."""
        endings = DESCRIPTIONS + WEIGHTS
        found = (path for path in self.folder.glob("*") if path.suffix.lower() in endings)
        return (self.config, *([self.weights] if self.weights else []), *found)

    def converted_files(self) -> list[Path]:
        """Those that a conversion can depend on, which a trainer's own state is not."""
        templates = self.folder.glob(f"{TEMPLATES}/*.jinja")
        files = (*self.model_files(), *templates, self.folder / CARD_FILE)
        return [path for path in files if not TRAINING_STATE.match(path.name)]
