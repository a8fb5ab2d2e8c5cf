"""What is wrong with a GGUF file whose header could be read."""

from dataclasses import dataclass
from enum import Enum, auto


class Defect(Enum):
    """The kinds of fault."""

    TRUNCATED = auto()
    OVERLAP = auto()
    MISALIGNED = auto()
    MISSING_KEY = auto()
    KEY_TYPE = auto()
    KEY_VALUE = auto()
    ASSUMED_KEY = auto()
    NO_PATTERN = auto()
    NO_WINDOW = auto()
    MASK = auto()
    FEATURE_WIDTH = auto()
    UNEVEN_QUERY_HEADS = auto()
    UNEVEN_HEADS = auto()
    UNEVEN_ROPE = auto()
    MISSING_TENSOR = auto()
    UNKNOWN_TENSOR = auto()
    SHAPE = auto()
    TENSOR_TYPE = auto()
    NORM_BIAS = auto()
    FUSED = auto()
    # Sound for the engine that the file was made for, but beyond what `DraftSpec` describes.
    UNSUPPORTED = auto()


@dataclass(frozen=True)
class Fault:
    """One defect, with the values seen. `role` is set where a known tensor is at fault."""

    defect: Defect
    message: str
    role: str | None = None
    # The field of `Overrides` that mends it, if one does.
    setting: str | None = None
