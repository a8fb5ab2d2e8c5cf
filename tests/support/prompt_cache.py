"""Looking into a prompt cache, and at what an engine computes with one."""

import threading

import numpy as np

from .engines import scheduler_of
from .logits import recorded_logits


def stored_files(folder):
    return sorted(folder.glob("*/[0-9]*-*"))


def wait_for_the_disk(engine):
    done = threading.Event()
    scheduler_of(engine).prompt_cache._files._submit(done.set)
    assert done.wait(60)


def answer(engine, prompt, count=12, **options):
    """The result, and the logits of each of its tokens."""
    with recorded_logits() as seen:
        result = engine.generate(prompt, max_tokens=count, ignore_eos=True, **options)
    return result, np.array(seen[0])


def cached_and_exact(engine, cold, prompt, **options):
    """How many tokens `engine` reuses. Its logits must have the bits that `cold` computes."""
    result, logits = answer(engine, prompt, **options)
    np.testing.assert_array_equal(logits, answer(cold, prompt, cache_prompt=False)[1])
    return result.stats.cached_tokens
