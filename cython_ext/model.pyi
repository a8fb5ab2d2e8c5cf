from collections.abc import Mapping, Sequence

from ..formats.errors import StrPath
from .compute import Compute

class Model:
    compute: Compute
    vocab_size: int
    hidden_size: int
    state_size: int
    layer_count: int
    bos: int
    eos: int
    end_tokens: frozenset[int]
    adds_bos: bool
    recurrent: bool
    sliding: bool
    def __init__(
        self,
        compute: Compute,
        paths: Sequence[StrPath],
        gpu_layers: int,
        end_tokens: Sequence[int] = (),
        overrides: Mapping[str, int] | None = None,
        with_head: bool = False,
    ) -> None: ...
    def adapt(self, path: StrPath) -> None: ...
    def infill_tokens(self) -> tuple[int, int, int, int, int]: ...
    def tokenize(self, text: bytes, midway: bool = False, special: bool = True) -> list[int]: ...
    def piece(self, token: int, special: bool = False) -> bytes: ...
    def is_added(self, token: int) -> bool: ...
    def ends_text(self, token: int) -> bool: ...
    def tokenizer_addresses(self) -> tuple[int, int]: ...
