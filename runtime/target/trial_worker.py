"""The child process of a trial load: a request on stdin, and on stdout what libllama made of it.

It imports little, since every load waits for it.
"""

import json
import resource
import sys

from ...cython_ext.compute import Compute
from ...cython_ext.context import Context
from ...cython_ext.model import Model
from ...formats.errors import NativeError

_F16 = 1
_ROWS = 3


def _try(paths: list[str], layers: list[int], native_taps: bool, threads: int) -> dict[str, object]:
    # The weights stay mapped as they are, so the load that follows finds them in the page cache.
    model = Model(Compute(threads, None, repack=False), paths, 0)
    # A pre-tokenizer that does not go with the file's kind of tokenizer aborts on two blanks.
    model.tokenize(b"Hello,  world 1\n")
    model.piece(0)
    context = Context(
        model,
        size=256,
        batch_size=_ROWS,
        outputs=_ROWS,
        key_type=_F16,
        value_type=_F16,
        flash=None,
        layers=layers,
        native_taps=native_taps,
        sequences=1,
        snapshots=0,
    )
    context.decode([(0, [0] * _ROWS, 0, _ROWS)])
    return {"missing_layers": context.missing_layers(), "causal": context.causal}


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        # One line, since a fork of the parent may hold the pipe open.
        outcome = _try(**json.loads(sys.stdin.readline()))
    except (NativeError, MemoryError) as error:
        outcome = {"failure": str(error) or type(error).__name__}
    print(json.dumps(outcome))
