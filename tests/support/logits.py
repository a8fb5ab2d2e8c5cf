"""The logits that an engine draws its tokens from."""

from contextlib import contextmanager
from unittest import mock

from dflash_gguf.cython_ext.sampler import Sampler


@contextmanager
def recorded_logits():
    """Yields a list that gets, for each generation begun inside, the list of its rows."""
    seen = []

    class Recorder:
        def __init__(self, *arguments):
            self.sampler, self.rows = Sampler(*arguments), []
            seen.append(self.rows)

        def __getattr__(self, name):
            return getattr(self.sampler, name)

        def choose(self, context, row):
            self.rows.append(context.copy_logits(row))
            return self.sampler.choose(context, row)

    with mock.patch("dflash_gguf.runtime.sequence.Sampler", Recorder):
        yield seen
