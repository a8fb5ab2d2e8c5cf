"""Keys that may hold a value for each layer."""

from typing import Any

from ...gguf.entries import ValueType
from ...gguf.faults import Defect
from ...gguf.keys import BOOL, I32, OWN, U32, KeyReader, KeyWriter
from ...limits import POSITIONS
from ..spec import Layer

CAUSAL = ".attention.causal"
WINDOW = ".attention.sliding_window"
PATTERN = ".attention.sliding_window_pattern"
_WINDOWS = OWN + "layer_windows"
_CAUSAL_LAYERS = OWN + "causal_layers"


def uniform(
    keys: KeyReader, key: str, layer_count: int, what: str, defect: Defect, *kinds: ValueType
) -> Any:
    """Layer 0's value in the array `key`, noting each layer that has another."""
    values = keys.items(key, layer_count, layer_count, *kinds)
    if not values:
        return None
    for index, value in enumerate(values):
        if value != values[0]:
            keys.fault(
                defect, f"layer {index} has {what} {value:.10g}, layer 0 has {values[0]:.10g}"
            )
    return values[0]


def uniform_count(
    keys: KeyReader, key: str, layer_count: int, most: int, what: str, defect: Defect
) -> int | None:
    """A count given once or for each layer."""
    if not keys.is_array(key):
        return keys.count(key, most)
    value: int | None = uniform(keys, key, layer_count, what, defect, U32, I32)
    return value if value is not None and keys.within(keys.full(key), value, 1, most) else None


def _implied_causality(sliding: list[bool], flag: bool | None, trust_false: bool) -> list[bool]:
    """The authors' default, causal where sliding, unless the flag says more."""
    if flag or (flag is False and trust_false):
        return [flag] * len(sliding)
    return sliding


def write_layers(keys: KeyWriter, layers: tuple[Layer, ...], flag: bool, trust_false: bool) -> None:
    """Set the standard mask keys, and ours for what those cannot say."""
    sliding = [layer.window is not None for layer in layers]
    windows = [layer.window or 0 for layer in layers]
    causal = [layer.causal for layer in layers]
    keys.put(CAUSAL, BOOL, flag)
    if any(sliding):
        keys.put(WINDOW, U32, max(windows))
        keys.put(PATTERN, BOOL, sliding)
    if len(set(windows) - {0}) > 1:
        keys.put(_WINDOWS, U32, windows)
    if causal != _implied_causality(sliding, flag, trust_false):
        keys.put(_CAUSAL_LAYERS, BOOL, causal)


def read_layers(keys: KeyReader, count: int, trust_false: bool) -> tuple[Layer, ...]:
    """Each layer's mask. `trust_false` is off where converters write a false flag regardless."""
    window = keys.count(WINDOW, POSITIONS, least=0)
    pattern = keys.items(PATTERN, count, count, BOOL, U32, I32)
    if window and PATTERN not in keys:
        message = f"{keys.full(WINDOW)} is {window}, but {keys.full(PATTERN)} is missing"
        keys.fault(Defect.NO_PATTERN, message)
    if pattern and any(pattern) and WINDOW not in keys:
        message = f"{keys.full(PATTERN)} marks sliding layers, but {keys.full(WINDOW)} is missing"
        keys.fault(Defect.NO_WINDOW, message)
    sliding = [bool(window and marked) for marked in pattern or [False] * count]
    windows = keys.items(_WINDOWS, count, count, U32) or [0] * count
    implied = _implied_causality(sliding, keys.flag(CAUSAL), trust_false)
    causal = keys.items(_CAUSAL_LAYERS, count, count, BOOL) or implied
    return tuple(
        Layer(min(windows[i], POSITIONS) or window if sliding[i] else None, causal[i])
        for i in range(count)
    )
