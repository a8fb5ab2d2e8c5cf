"""z-lab's rules for a config, from which each trainer departs in a few places."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

from ...draft.spec import DraftSpec
from ...gguf.tensor_types import Shape
from ..config import Config


class TargetFacts(Protocol):
    """What a draft's config may leave to its target."""

    @property
    def vocab_size(self) -> int: ...
    @property
    def layer_count(self) -> int: ...
    @property
    def embedding_scale(self) -> float: ...


@dataclass(frozen=True)
class Given:
    """What is known from outside the config: the shapes of the stored tensors, and the target."""

    shapes: Mapping[str, Shape] = field(default_factory=dict)
    target: TargetFacts | None = None


# Keys that change the maths where a server reads them. A trainer that builds on a target's config
# may copy them along, and its own Qwen3 layers read none.
SERVING_KEYS = (
    *("is_causal", "causal", "no_rope_layers", "use_gemma_norm"),
    *("input_embedding_scale", "output_multiplier", "logit_scale"),
)


class Schema:
    """One trainer's way of writing a config. A subclass is a table of where it departs."""

    # Keys that it writes or copies, and computes nothing from.
    ignored_keys: ClassVar[tuple[str, ...]] = ()

    def matches(self, config: Config) -> bool:
        """Whether this trainer wrote `config`."""
        return True

    def layer_config(self, config: Config) -> Config:
        """The keys of the draft's layers, where it keeps them apart from the rest."""
        return config.section()

    def standard(self, config: Config) -> Config:
        """`config` as it would read under z-lab's rules, with the same meaning."""
        return config

    def amend(self, spec: DraftSpec, config: Config, given: Given) -> DraftSpec:
        """`spec` with what no key says."""
        return spec


def class_name(config: Config) -> str:
    """The model class that `config` names, if any."""
    return next(iter(config.texts("architectures")), "")


def target_depth(config: Config, given: Given) -> int | None:
    """How many layers the target has, if anything says."""
    # Some exports write 0 for a depth that they do not know.
    if depth := config.integer("num_target_layers", 0, low=0):
        return depth
    return given.target.layer_count if given.target else None
