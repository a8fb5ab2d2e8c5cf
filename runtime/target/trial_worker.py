"""The child process of a trial load: a request on stdin, and on stdout what libllama made of it.

It says what it is about to try, since that may abort. It imports little, since every load waits.
"""

import json
import resource
import sys
from typing import TYPE_CHECKING

from ...cython_ext.compute import Compute
from ...cython_ext.context import Context
from ...cython_ext.model import Model
from ...formats.errors import NativeError

if TYPE_CHECKING:
    from ...formats.target.head import HeadKind

_F16 = 1
_ROWS = 3


def _load(paths: list[str], threads: int) -> Model:
    # The weights stay mapped as they are, so the load that follows finds them in the page cache.
    model = Model(Compute(threads, None, repack=False), paths, 0)
    # A pre-tokenizer that does not go with the file's kind of tokenizer aborts on two blanks.
    model.tokenize(b"Hello,  world 1\n")
    model.piece(0)
    return model


def _run(model: Model, layers: list[int], native_taps: bool) -> Context:
    context = Context(
        model,
        size=256,
        batch_size=_ROWS,
        outputs=_ROWS,
        cache_type=_F16,
        flash=None,
        layers=layers,
        native_taps=native_taps,
        sequences=1,
        snapshots=0,
    )
    context.decode([(0, [0] * _ROWS, 0, _ROWS)])
    return context


def _try_head(
    target: Context,
    paths: list[str],
    kind: "HeadKind",
    steps: int,
    taps: list[int],
    shares_cells: bool,
) -> None:
    from ...cython_ext.head_context import HeadContext

    features = target.features(range(_ROWS), taps)
    target.clear()
    model = Model(target.model.compute, paths, 0, with_head=True)
    for layer in range(steps):
        head = HeadContext(model, target, kind, layer, sequences=1)
        states = head.encode(features) if kind == "eagle3" else features
        if kind != "assistant":
            head.read(0, [0] * _ROWS, 0, states)
            if not shares_cells:
                head.restore_state(0, head.save_state(0, whole=True), whole=True)
            if not head.truncate(0, 1):
                raise NativeError("its cache cannot be rolled back")
        head.step([(0, 0, 1)], states)


def _say(**outcome: object) -> None:
    print(json.dumps(outcome), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # One line, since a fork of the parent may hold the pipe open.
    request = json.loads(sys.stdin.readline())
    try:
        loaded = _load(request["paths"], request["threads"])
        tried = _run(loaded, **request["capture"])
        _say(missing_layers=tried.missing_layers(), causal=tried.causal)
        if request["adapter"]:
            _say(trying="adapter_failure")
            loaded.adapt(request["adapter"])
            _run(loaded, **request["capture"])
        if request["head"] and not tried.missing_layers():
            _say(trying="head_failure")
            _try_head(tried, **request["head"])
    except (NativeError, MemoryError) as error:
        _say(failure=str(error) or type(error).__name__)
