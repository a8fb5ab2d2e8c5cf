"""Conversations on disk. `test_prompt_cache_faults.py` has what can go wrong with the disk."""

import itertools
import random
import shutil
import subprocess
import sys
import threading
from unittest import mock

import numpy as np
import pytest

import dflash_gguf as dg
from dflash_gguf.cython_ext.kernels import instruction_sets
from dflash_gguf.runtime.core.prompt_cache import writer
from dflash_gguf.runtime.core.prompt_cache.folder import Folder
from dflash_gguf.runtime.loading import prompt_cache as opening
from support.checkpoints import refused
from support.deepseek4 import write_deepseek4
from support.engines import core_of
from support.heads import HEADS, recorded_steps
from support.native import needs_our_kernels
from support.prompt_cache import answer, cached_and_exact, stored_files, wait_for_the_disk
from support.scripts import Chains, some_tokens
from support.targets import ARCHITECTURES, write_target
from support.tokenizer import EOS

pytestmark = needs_our_kernels
PROMPT = some_tokens(300)
KINDS = ("llama", "gemma4", "qwen35", "qwen3next")
SYSTEM = {"role": "system", "content": "Answer briefly, 1 2 3. " * 9}


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize("parallel", [1, 3])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_conversation_goes_on_after_a_restart_with_the_same_bits(
    architecture, parallel, open_engine, tmp_path
):
    # Other options that change no bit do not matter.
    with open_engine(architecture, prompt_cache=tmp_path, parallel=4 - parallel) as engine:
        text = PROMPT + answer(engine, PROMPT, 70)[0].tokens
    cold = open_engine(architecture, None)
    options = {"parallel": parallel, "threads": 2, "context": 900}
    with open_engine(architecture, prompt_cache=tmp_path, **options) as engine:
        assert cached_and_exact(engine, cold, text + some_tokens(9, seed=1)) == len(text) - 1
        answer(engine, [300])
        # Far behind any sliding window. A hybrid saved its state at the prompt's last block.
        is_hybrid = architecture in ("qwen35", "qwen3next")
        assert cached_and_exact(engine, cold, PROMPT[:270]) == 256
        assert cached_and_exact(engine, cold, PROMPT[:150]) == (0 if is_hybrid else 128)


@pytest.mark.parametrize(
    "options", [{"cache_type": "q8_0"}, {"cache_type": "f32"}, {"kernels": "ggml"}], ids=str
)
@pytest.mark.parametrize("architecture", KINDS[:3])
def test_every_layout_of_the_cache_comes_back(architecture, options, open_engine, tmp_path):
    """With f32 the values are transposed. ggml's kernels give the same bits for the same passes."""
    with open_engine(architecture, None, prompt_cache=tmp_path, width=1, **options) as engine:
        text = PROMPT + answer(engine, PROMPT)[0].tokens + some_tokens(5, seed=1)
        wait_for_the_disk(engine)
        shutil.copytree(tmp_path, copy := tmp_path.with_name(tmp_path.name + "-copy"))
        _, truth = answer(engine, text)
    with open_engine(architecture, None, prompt_cache=copy, width=1, **options) as engine:
        result, logits = answer(engine, text)
    assert result.stats.cached_tokens == len(text) - 6
    np.testing.assert_array_equal(logits, truth)


@pytest.mark.parametrize("draft_context", [4096, 100, 16])
@pytest.mark.parametrize(
    ("architecture", "case"), [*((kind, "plain") for kind in KINDS), ("llama", "lilicorr")]
)
def test_a_dflash_draft_guesses_as_if_it_had_read_the_text(
    architecture, case, draft_context, open_engine, tmp_path
):
    def guesses(prompt, **options):
        with open_engine(architecture, case, draft_context=draft_context, **options) as engine:
            script = Chains(prompt).install(engine)
            return answer(engine, prompt)[0], script.guesses

    text = PROMPT + guesses(PROMPT, prompt_cache=tmp_path)[0].tokens + some_tokens(9, seed=1)
    (result, restored), (_, computed) = guesses(text, prompt_cache=tmp_path), guesses(text)
    assert result.stats.cached_tokens == 311
    assert computed
    np.testing.assert_allclose(restored, computed, rtol=0, atol=5e-3 * (draft_context < 4096))


@pytest.mark.parametrize("kind", HEADS)
def test_a_head_guesses_as_if_it_had_read_the_text(kind, heads, tmp_path):
    def steps(prompt, **options):
        with dg.Engine(*heads(kind), threads=1, width=3, **options) as engine:
            with recorded_steps() as seen:
                result, _ = answer(engine, prompt)
            return result, [step.logits for step in seen]

    text = PROMPT + steps(PROMPT, prompt_cache=tmp_path)[0].tokens + some_tokens(9, seed=1)
    for prompt, least in ((text, 310), (PROMPT[:270], 255)):
        (result, restored), (_, computed) = steps(prompt, prompt_cache=tmp_path), steps(prompt)
        assert result.stats.cached_tokens >= least
        assert computed
        np.testing.assert_array_equal(restored, computed)


def test_drafts_share_the_targets_files_and_each_keeps_its_own(open_engine, pair, tmp_path):
    def cached(draft):
        with dg.Engine(pair()[0], draft, threads=1, prompt_cache=tmp_path) as engine:
            return cached_and_exact(engine, cold, PROMPT)

    cold, first, second = open_engine(case=None), pair()[1], pair(case="lilicorr")[1]
    small_model = pair(seed=1)[0]
    drafts = [None, None, small_model, first, first, second, second, first]
    assert [cached(draft) for draft in drafts] == [0, 299, 299, 192, 299, 192, 299, 299]


@pytest.mark.parametrize("architecture", KINDS)
def test_an_evicted_conversation_comes_back_and_shares_its_system_prompt(
    architecture, open_engine, tmp_path
):
    engine, cold = open_engine(architecture, prompt_cache=tmp_path), open_engine(architecture, None)
    chat = [SYSTEM, user("What is 1 + 1? " * 5)]
    first = engine.tokenize(chat)
    answer(engine, chat)
    answer(engine, some_tokens(80))
    turn = [*chat, {"role": "assistant", "content": "2"}, user("And 2 + 2?")]
    assert len(first) - 12 <= cached_and_exact(engine, cold, turn) <= len(first)
    answer(engine, some_tokens(80))
    assert cached_and_exact(engine, cold, [SYSTEM, user("Hello")]) > first.index(EOS)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("architecture", [*KINDS, "inside", "eagle3"])
def test_random_traffic_gives_the_same_bits(architecture, seed, pair, heads, tmp_path):
    """Streams share few cells, and so restored cells lie in any order."""
    rng = random.Random(seed)
    files = heads(architecture) if architecture in HEADS else pair(architecture)
    cold, texts, reused = dg.Engine(files[0], "none", threads=1), [PROMPT], 0
    options = {"parallel": 2, "conversations": 3, "context": 450, "draft_context": 150}
    for _ in range(2):
        with dg.Engine(*files, threads=1, prompt_cache=tmp_path, **options) as engine:
            streams = []
            for _ in range(12):
                text = rng.choice(texts)
                prompt = text[: rng.choice([380, 380, rng.randrange(380)])]
                prompt += some_tokens(rng.randrange(1, 40), rng.randrange(99))
                prompt += [EOS] * rng.randrange(2)
                if rng.random() < 0.3:
                    streams.append((prompt, engine.stream(prompt, max_tokens=12, ignore_eos=True)))
                    next(streams[-1][1])
                    continue
                reused += cached_and_exact(engine, cold, prompt, width=rng.choice([1, 4, "auto"]))
                texts.append(prompt + answer(cold, prompt)[0].tokens)
            for prompt, stream in streams:
                assert [*stream][-1].result.tokens == answer(cold, prompt)[0].tokens
    assert reused > 1000


def test_a_turn_writes_only_what_it_adds(open_engine, tmp_path):
    with open_engine(case=None, prompt_cache=tmp_path) as engine:
        text = PROMPT + answer(engine, PROMPT)[0].tokens
        wait_for_the_disk(engine)
        with mock.patch.object(Folder, "write") as write:
            answer(engine, text + some_tokens(20, seed=1))
            wait_for_the_disk(engine)
    assert [int(call.args[0].split("-")[0]) for call in write.call_args_list] == [320, 332, 343]


def test_a_stalled_disk_stalls_no_answer_and_bounds_the_memory(open_engine, tmp_path):
    released, write = threading.Event(), Folder.write

    def stalled(*arguments):
        assert released.wait(60)
        write(*arguments)

    cold = open_engine(case=None)
    with (
        mock.patch.object(Folder, "write", stalled),
        mock.patch.object(writer, "_BACKLOG_BYTES", 100_000),
        open_engine(case=None, prompt_cache=tmp_path) as engine,
    ):
        answer(engine, PROMPT)
        answer(engine, [300])
        # Two pieces of 64 KiB wait, and the rest went with their slot.
        assert cached_and_exact(engine, cold, PROMPT) == 128
        assert core_of(engine).unsaved and not stored_files(tmp_path)
        released.set()
    assert cached_and_exact(open_engine(case=None, prompt_cache=tmp_path), cold, PROMPT) == 299


def test_an_unfinished_text_is_written_at_shutdown(open_engine, tmp_path):
    with open_engine(prompt_cache=tmp_path, width=1) as engine:
        stream = engine.stream(PROMPT, ignore_eos=True)
        text = PROMPT + [chunk.token for chunk in itertools.islice(stream, 9)]
    result, _ = answer(open_engine(prompt_cache=tmp_path, width=1), [*text, 300])
    assert result.stats.cached_tokens == len(text) - 1


def test_an_engine_that_is_never_closed_writes_all_before_python_exits(files, tmp_path):
    script = f"""
import sys, time, dflash_gguf as dg
from dflash_gguf.runtime.core.prompt_cache.folder import Folder
write, Folder.write = Folder.write, lambda *given: time.sleep(0.05) or write(*given)
kept, dropped = (dg.Engine(sys.argv[1], threads=1, prompt_cache=sys.argv[2]) for _ in range(2))
stream = kept.stream({PROMPT})
next(stream)
dropped.generate({PROMPT[::-1]}, max_tokens=1)
del dropped
"""
    done = subprocess.run([sys.executable, "-c", script, files[0], tmp_path], capture_output=True)
    assert (done.returncode, done.stderr, len(stored_files(tmp_path))) == (0, b"", 10)


def test_callers_learn_no_more_than_in_memory(open_engine, tmp_path):
    secret = [*PROMPT[:100], EOS, *PROMPT[100:150]]
    with open_engine(case=None, prompt_cache=tmp_path / "cache") as engine:
        answer(engine, secret, cache_salt="a")

    def cached(length, salt):
        shutil.copytree(tmp_path / "cache", copy := tmp_path / f"{length}{salt!a}")
        with open_engine(case=None, prompt_cache=copy) as engine:
            return answer(engine, [*secret[:length], 65], cache_salt=salt)[0].stats.cached_tokens

    assert [cached(n, "a") for n in (63, 100, 101, 127, 150, 151)] == [0, 64, 101, 101, 128, 151]
    assert [cached(151, salt) for salt in ("", "b", "\ud800")] == [0, 0, 0]


def test_a_request_that_reuses_nothing_stores_nothing(open_engine, tmp_path):
    with open_engine(prompt_cache=tmp_path) as engine:
        answer(engine, PROMPT, cache_prompt=False)
        answer(engine, PROMPT[:30])
    assert not stored_files(tmp_path)


def test_scores_of_a_stored_prompt_are_whole(open_engine, tmp_path):
    with open_engine(prompt_cache=tmp_path) as engine:
        truth = answer(engine, PROMPT, prompt_logprobs=True)[0].prompt_logprobs
        answer(engine, [300])
        assert answer(engine, PROMPT, prompt_logprobs=True)[0].prompt_logprobs == truth


def test_another_model_or_arithmetic_is_never_used(pair, tmp_path):
    def cached(target, **options):
        with dg.Engine(target, threads=1, prompt_cache=tmp_path / "cache", **options) as engine:
            return answer(engine, PROMPT)[0].stats.cached_tokens

    target = shutil.copy(pair()[0], tmp_path / "target.gguf")
    assert [cached(pair()[0]), cached(target)] == [0, 299]
    others = [{"cache_type": "q8_0"}, {"flash_attention": False}, {"kernels": "ggml"}]
    others += [{"kernels": name} for name in instruction_sets()[1:]]
    assert [cached(target, **options) for options in others] == [0] * len(others)
    with mock.patch.object(opening, "_probe", return_value=b"another device"):
        assert cached(target) == 0
    # One bit of one weight, under the same name.
    with target.open("r+b") as file:
        file.seek(target.stat().st_size // 8 * 4)
        changed = file.read(1)[0] ^ 1
        file.seek(-1, 1)
        file.write(bytes([changed]))
    assert cached(target) == 0


def test_a_model_that_is_replaced_while_it_loads_is_refused(pair, tmp_path):
    target = shutil.copy(pair()[0], tmp_path / "target.gguf")

    def replace():
        write_target(tmp_path / "new.gguf", seed=1).replace(target)

    with (
        mock.patch("dflash_gguf.runtime.target.model.require_loadable", lambda *_: replace()),
        refused("target.gguf: it changed while it was being loaded"),
    ):
        dg.Engine(target, threads=1, prompt_cache=tmp_path / "cache")


def test_a_cache_that_cannot_be_cut_in_pieces_runs_without_the_disk(tmp_path):
    target = write_deepseek4(tmp_path / "target.gguf")
    with pytest.warns(dg.DFlashWarning, match="cannot be kept on disk"):
        engine = dg.Engine(target, threads=1, prompt_cache=tmp_path)
    with engine:
        assert len(answer(engine, PROMPT)[0].tokens) == 12
    assert not stored_files(tmp_path)
