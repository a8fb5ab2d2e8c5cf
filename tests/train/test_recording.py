"""What is recorded in wide batches is what the target computes for each text alone."""

from collections import Counter
from itertools import count, islice

import numpy as np
import pytest

import dflash_gguf as dg
from dflash_gguf.formats.errors import DFlashError, NativeError
from dflash_gguf.formats.target.file import read_target
from dflash_gguf.runtime.options import EngineConfig
from dflash_gguf.train import capture
from dflash_gguf.train.dataset import Spans
from dflash_gguf.train.prompts import HELD_OUT, load_prompts
from dflash_gguf.train.recorder import recording_config
from dflash_gguf.train.shards import CHOICES
from support.gguf_edit import Gguf
from support.targets import write_target
from support.tokenizer import EOS, IM_START
from support.training import as_recording, recorded, some_prompts, write_prompts

PROMPTS = some_prompts(48)


def as_floats(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def answer_of(text):
    return text.rows["tokens"][text.prompt_rows :].tolist()


@pytest.mark.parametrize("architecture", ["llama", "qwen35", "gemma4", "qwen3moe"])
@pytest.mark.parametrize("window", [16, 400])
def test_a_text_has_the_targets_own_tokens_features_and_choices(architecture, window, tmp_path):
    target = write_target(tmp_path / "target.gguf", architecture)
    # The system message is read once, and later texts take its rows from other slots.
    system = {"role": "system", "content": "Be brief. " * 12}
    prompts = [[system, {"role": "user", "content": prompt}] for prompt in PROMPTS]
    texts, order = recorded(target, 40, window=window, prompts=prompts), load_prompts(prompts)
    with (
        dg.Engine(target, threads=1) as engine,
        dg.Target(target, capture=(0, 2), threads=1) as alone,
    ):
        for number in (0, 1, 31, 35):
            text, prompt = texts[number], engine.tokenize(order[number].prompt)
            answer = answer_of(text)
            assert text.prompt_rows == min(window, len(prompt))
            assert answer == engine.generate(prompt, max_tokens=len(answer)).tokens
            alone.rewind(0)
            features, logits = alone.feed(prompt + answer[:-1], outputs=len(answer))
            stored = as_floats(text.rows["features"][:-1])
            np.testing.assert_allclose(stored, features[-len(stored) :], rtol=0.01, atol=0.02)
            logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
            choices = text.rows["choices"][text.prompt_rows :]
            assert choices[:, 0].tolist() == answer
            for expected in (
                np.take_along_axis(logprobs, choices, 1),
                -np.sort(-logprobs)[:, :CHOICES],
            ):
                np.testing.assert_allclose(
                    text.rows["logprobs"][text.prompt_rows :], expected, atol=0.05
                )


def test_the_target_writes_varied_prompts_inside_its_template(target):
    texts = recorded(target, 40, window=400)
    prompts = {tuple(text.rows["tokens"][: text.prompt_rows]) for text in texts.values()}
    assert len(prompts) == len(texts)
    for prompt in prompts:
        assert (prompt.count(IM_START), prompt.count(EOS)) == (2, 1)
    again = recorded(target, 8, window=400, first=3)
    assert answer_of(again[5])[:8] == answer_of(texts[5])[:8]


def test_without_a_template_the_target_continues_its_own_text(target):
    for text in recorded(target, 8, window=400, raw=True).values():
        assert text.prompt_rows > 1
        assert IM_START not in text.rows["tokens"][: text.prompt_rows]


def test_prompts_that_run_out_are_answered_again_but_never_the_held_out_ones(target):
    texts = recorded(target, 200, window=400, prompts=PROMPTS)

    def prompt_of(text):
        return tuple(text.rows["tokens"][: text.prompt_rows])

    held_out = {prompt_of(text) for number, text in texts.items() if number in HELD_OUT}
    others = [text for number, text in texts.items() if number not in HELD_OUT]
    assert len(held_out) == 4
    assert held_out.isdisjoint(map(prompt_of, others))
    assert len({(prompt_of(text), *answer_of(text)) for text in others}) > 3 * len(PROMPTS)


def test_an_answer_ends_once_it_loops(target):
    answers = [answer_of(text) for text in recorded(target, 40, max_tokens=300).values()]
    for answer in answers:
        phrases = Counter(tuple(answer[at : at + 24]) for at in range(len(answer) - 24))
        assert max(phrases.values(), default=1) == 1
    assert any(
        answer[-24:] == answer[at : at + 24] for answer in answers for at in range(len(answer) - 24)
    )


def test_a_logged_answer_is_left_out_of_its_prompt():
    asked = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    logged = [[*one, {"role": "assistant", "content": text}] for one in asked for text in "AB"]
    assert [p.prompt for p in load_prompts(logged)] == [p.prompt for p in load_prompts(asked)]


@pytest.mark.parametrize("fails_at", [0, 60])
def test_recording_goes_on_after_a_failed_pass(fails_at, target, monkeypatch):
    calls, convert = count(), capture._as_bfloat16

    def failing(features):
        if next(calls) == fails_at:
            raise NativeError("its hidden states are not finite")
        return convert(features)

    expected = recorded(target, 90, prompts=PROMPTS)
    monkeypatch.setattr(capture, "_as_bfloat16", failing)
    texts = recorded(target, 40, prompts=PROMPTS)
    for number, text in texts.items():
        assert answer_of(text) == answer_of(expected[number])[: text.answer_length]


def test_held_out_texts_that_were_cut_off_are_asked_again(target, tmp_path):
    texts = recorded(target, 32)
    recording = as_recording(tmp_path, {number: texts[number] for number in (0, 5, 30)})
    assert list(islice(recording.numbers_to_record(), 4)) == [12, 24, 31, 32]


def test_the_order_of_a_file_and_its_repeats_change_nothing(tmp_path):
    path = write_prompts(tmp_path / "prompts.jsonl", [*reversed(PROMPTS), *PROMPTS[:5]])
    assert [p.prompt for p in load_prompts(path)] == [p.prompt for p in load_prompts(PROMPTS)]
    with pytest.raises(DFlashError, match="47 different prompts"):
        load_prompts(PROMPTS[1:] * 2)
    with pytest.raises(DFlashError, match=r"prompts\.jsonl: it has 0 different prompts"):
        load_prompts(write_prompts(path, []))


def test_an_epoch_covers_every_anchor_and_goes_on_where_it_stopped(target, tmp_path):
    training, held_out = as_recording(tmp_path, recorded(target, 60, max_tokens=90)).split()
    assert set(held_out.texts["number"]) == set(HELD_OUT[: len(held_out.texts)])
    spans = Spans(training, 16, 8, 4)
    wanted = {
        (t["number"], row) for t in training.texts for row in range(t["answer"], t["end"] - 1)
    }
    each = sum(len(list(spans.in_order(text))) for text in training.texts)
    order = [(text["number"], row) for text, row in islice(spans.shuffled(0), 2 * each)]
    for epoch in order[:each], order[each:]:
        assert {(number, row + at) for number, row in epoch for at in range(8)} >= wanted
    assert order[:each] != order[each:]
    resumed = islice(spans.shuffled(each + 5), each - 5)
    assert [(text["number"], row) for text, row in resumed] == order[each + 5 :]


@pytest.mark.parametrize(("context", "recorded_at"), [(256, 100), (1024, 257)])
def test_longrope_is_recorded_with_the_factors_that_it_will_run_on(context, recorded_at, tmp_path):
    file = Gguf.read(write_target(tmp_path / "target.gguf"))
    file.key(".rope.scaling.original_context_length", 256).tensor("rope_factors_long.weight", (16,))
    target = read_target(file.write(tmp_path / "long.gguf"))
    assert recording_config(target, EngineConfig(context=context), 100).context == recorded_at
