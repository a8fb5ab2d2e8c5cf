"""An agent's long conversation, on real chat templates, reads little twice."""

import random
from unittest import mock

import pytest

import dflash_gguf as dg
from dflash_gguf.runtime.target.slot import shared_prefix
from support.engines import scheduler_of
from support.scripts import some_tokens
from support.speakers import HARMONY, TOOLS, real_template
from support.targets import VOCAB, Model, Sizes
from support.tokenizer import add_tokenizer

SYSTEM = {"role": "system", "content": " ".join(f"Rule {n}: be brief." for n in range(60))}
CASES = {
    "qwen3.5": ("qwen35", 0, []),
    "qwen3.5 with its head": ("qwen35", 1, []),
    "gpt-oss": ("gpt-oss", 0, HARMONY),
    "gemma4": ("gemma4", 0, ["<|turn>", "<turn|>", "<|tool_response>", "<tool_response|>"]),
}


def write_chatting(path, case):
    architecture, mtp_layers, markers = CASES[case]

    class Chatting(Model):
        def add_tokenizer(self, writer, vocab):
            add_tokenizer(writer, vocab, markers, real_template(case.split()[0]))

    sizes = Sizes(64, 4, 128, mtp_layers=mtp_layers)
    return Chatting(architecture, sizes).write(path, VOCAB, context=16384)


def words(rng, count):
    return " ".join("".join(rng.choices("abcdefgh", k=5)) for _ in range(count))


def agent_turns(rng):
    """The messages of each request. The user speaks again after up to eight tool calls."""
    messages = [SYSTEM]
    while True:
        messages = [*messages, {"role": "user", "content": words(rng, 12)}]
        yield messages
        for call in range(rng.choice([1, 3, 8])):
            function = {"name": "get_weather", "arguments": {"city": words(rng, 1)}}
            calls = [{"id": f"call{call}", "type": "function", "function": function}]
            messages = [
                *messages,
                {"role": "assistant", "reasoning_content": words(rng, 6), "tool_calls": calls},
                {"role": "tool", "tool_call_id": f"call{call}", "content": words(rng, 15)},
            ]
            yield messages
        answer = {"content": words(rng, 10), "reasoning_content": words(rng, 6)}
        messages = [*messages, {"role": "assistant"} | answer]


@pytest.mark.parametrize("case", CASES)
def test_no_turn_reads_more_than_what_changed_and_one_message(case, tmp_path):
    target, rng = write_chatting(tmp_path / "target.gguf", case), random.Random(0)
    options = {"threads": 1, "context": 16384}
    engine, cold = dg.Engine(target, conversations=4, **options), dg.Engine(target, **options)
    is_mark, earlier = scheduler_of(engine).target.marks_message, []

    def check(messages, compare=False):
        prompt = engine.tokenize(messages, tools=TOOLS)
        result = engine.generate(messages, tools=TOOLS, max_tokens=4, logprobs=1)
        unchanged = max((shared_prefix(prompt, other) for other in earlier), default=0)
        # Between one message and the next there are two marks.
        marks = [0, 0, 0, *(at for at in range(unchanged) if is_mark(prompt[at]))]
        assert result.stats.cached_tokens >= marks[-3]
        earlier.append(prompt)
        if compare:
            request = {"tools": TOOLS, "max_tokens": 4, "logprobs": 1, "cache_prompt": False}
            expected = cold.generate(messages, **request).logprobs
            assert [x.logprob for x in result.logprobs] == pytest.approx(
                [x.logprob for x in expected], abs=0.02
            )

    for turn, messages in zip(range(30), agent_turns(rng), strict=False):
        check(messages, compare=turn > 20 and messages[-1]["role"] == "user")
        # Other clients: one under the same instructions, and one with nothing in common.
        check([SYSTEM, {"role": "user", "content": words(rng, 8)}], compare=turn == 5)
        engine.generate(some_tokens(40, turn), max_tokens=2)
    edited = [*messages, {"role": "assistant", "content": "Done."}]
    for _ in range(2):
        check([*edited, {"role": "user", "content": words(rng, 12)}])


def test_a_hybrid_learns_where_raw_prompts_part(open_engine):
    engine, opening = open_engine("qwen35", None), some_tokens(200)
    prompts = [opening + some_tokens(100, seed) for seed in (1, 2, 3)]
    cached = [engine.generate(prompt, max_tokens=1).stats.cached_tokens for prompt in prompts]
    assert cached == [0, 0, 192]


@pytest.mark.parametrize(("free", "kept"), [(1 << 40, 6), (0, 1)])
def test_saved_states_stay_within_their_budget(free, kept, open_engine):
    with mock.patch("dflash_gguf.runtime.loading.memory.free_ram", return_value=free):
        engine = open_engine("qwen35", None)
    text = some_tokens(1500)
    for length in range(150, 1500, 150):
        engine.generate(text[:length], max_tokens=1)
    [slot] = scheduler_of(engine).target.slots
    assert len({slot.reachable(length) for length in range(len(slot.tokens))} - {0}) == kept
