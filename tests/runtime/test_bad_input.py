"""Unusable input is a `DFlashError`, where libllama would often abort."""

from dataclasses import fields, replace
from unittest import mock

import numpy as np
import pytest

import dflash_gguf as dg
from dflash_gguf.formats.draft.spec import Rope
from dflash_gguf.runtime.options import EngineConfig, SamplingParams
from dflash_gguf.runtime.text import prompts
from support import targets
from support.checkpoints import refused
from support.drafts import FEATURES
from support.engines import scheduler_of
from support.gguf_edit import Gguf, draft_gguf
from support.native import needs_our_kernels
from support.targets import CONTEXT, LAYERS, VOCAB

NAN = float("nan")


def each(table):
    cases = [(name, value) for name, values in table.items() for value in values]
    return pytest.mark.parametrize(("name", "value"), cases, ids=lambda x: repr(x)[:20])


@pytest.mark.parametrize("role", [0, 1], ids=["target", "draft"])
@pytest.mark.parametrize("fault", ["missing", "folder", "empty", "text", "cut short", "number"])
def test_a_file_that_is_no_model(role, fault, pair, tmp_path):
    files, path = list(pair()), tmp_path / "bad.gguf"
    contents = {"empty": b"", "text": b"hello" * 99, "cut short": files[role].read_bytes()[:-999]}
    if fault == "folder":
        path.mkdir()
    elif fault in contents:
        path.write_bytes(contents[fault])
    files[role] = 7 if fault == "number" else path
    with refused("7" if fault == "number" else r"bad\.gguf"):
        dg.Engine(*files, threads=1)


def test_a_swap_is_suggested_only_where_it_would_help(pair):
    target, draft = pair()
    for files in [(draft,), (draft, draft), (draft, "absent.gguf")]:
        with refused("^(?!.*swap).*draft"):
            dg.Engine(*files)
    with refused("swapped"):
        dg.Engine(draft, target)
    with refused("swapped"):
        dg.Drafter(target, draft)


@pytest.mark.parametrize("options", [{"hidden": 96}, {"layers": 2}, {"vocab": 400}], ids=str)
def test_a_mismatched_pair(options, pair):
    target, draft = pair(**options)[0], pair("llama", "own_head")[1]
    for open_it in (lambda: dg.Engine(target, draft), lambda: dg.Drafter(draft, target)):
        with refused(r"draft\.gguf.*Use tiny llama, the target that"):
            open_it()


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.drop("blk.1.ffn_up.weight"),
        lambda file: file.tensor("blk.1.ffn_up.weight", (64, 64)),
        lambda file: file.tensor("stray.weight", (64, 64)),
        lambda file: file.key("tokenizer.ggml.pre", "unheard-of"),
    ],
)
def test_a_target_that_libllama_refuses(damage, pair, tmp_path, capfd):
    path = damage(Gguf.read(pair()[0])).write(tmp_path / "bad.gguf")
    with refused(r"bad\.gguf"):
        dg.Engine(path, threads=1)
    assert not capfd.readouterr().err


@each(
    {
        "width": [0, 65, "wide", 2.0, True],
        "parallel": [0, 65, 1.5],
        "context": [0, 1, -5, 2**31, "big"],
        "draft_context": [0, 2**31],
        "threads": [0, -1, 10**6],
        "kernels": ["cuda"],
        "cache_type": ["q4_0", 16, []],
        "flash_attention": ["off", 2],
        "gpu_layers": [-2, "all"],
        "devices": [["nowhere"], "nowhere", [3], 3],
        "rpc": [["no port"], "127.0.0.1:0", "127.0.0.1:70000", [None], 50052],
    }
)
def test_bad_engine_options(name, value, open_engine):
    with refused("^" + name.removesuffix("s")):
        open_engine(**{name: value})


@each(
    {
        "max_tokens": [0, -1, 1.5],
        "temperature": [-1, NAN, float("inf"), "hot", 1e-40],
        "top_k": [-1, 2**40],
        "top_p": [1.5, NAN],
        "min_p": [-0.1],
        "repeat_penalty": [0, NAN],
        "frequency_penalty": [1e9, 10**400],
        "presence_penalty": ["0"],
        "penalty_window": [-1],
        "seed": [-1, 2**32 - 1, "x"],
        "width": [0, 65],
        "stop": ["", [""], [3], 3],
        "cancel": [True],
        "progress": [True],
        "template_options": ["x"],
    }
)
def test_bad_generation_options(name, value, engine):
    with refused("^" + name.replace("_", ".")):
        engine.stream("hello", **{name: value})


@pytest.mark.parametrize(
    "prompt",
    [
        *([], [VOCAB], [-1], [1.5], [[300]], [300] * CONTEXT, "x " * CONTEXT, "\ud800"),
        *(None, 5, b"bytes", {"role": "user"}, ["hello"], [{"role": "user"}], {300}, np.array(3)),
    ],
    ids=lambda prompt: ascii(prompt)[:20],
)
def test_bad_prompts(prompt, engine):
    with refused("^(prompt|messages)"):
        engine.stream(prompt)


def test_none_is_any_options_default(pair, engine):
    options = dict.fromkeys(field.name for field in fields(EngineConfig))
    unset = dict.fromkeys(field.name for field in fields(SamplingParams)) | {"max_tokens": 5}
    result = dg.Engine(*pair(), **options).generate("hi", **unset)
    assert result.tokens == engine.generate(prompt="hi", max_tokens=5).tokens


def test_a_huge_prompt_is_refused_from_its_start(engine):
    text = "<|im_start|>user\nHello there<|im_end|>\n" * 50_000
    with mock.patch.object(prompts, "tokenize", wraps=prompts.tokenize) as spy:
        for raw in (True, False):
            with refused("^prompt: .* no room"):
                engine.generate(text, raw=raw)
    assert max(len(call.args[1]) for call in spy.call_args_list) < 20 * CONTEXT


def test_a_long_text_of_few_tokens_fits(open_engine):
    result = open_engine(context=2048).generate("<|endoftext|>" * 2000, raw=True, max_tokens=1)
    assert result.stats.prompt_tokens == 2000


def test_an_empty_raw_prompt(engine):
    with refused("empty"):
        engine.generate("", raw=True)


def test_a_target_without_a_template_runs_only_raw(pair, tmp_path):
    path = Gguf.read(pair()[0]).drop("tokenizer.chat_template").write(tmp_path / "t.gguf")
    engine = dg.Engine(path, threads=1)
    with refused("--raw"):
        engine.generate("hello")
    assert len(engine.generate("hello", raw=True, max_tokens=3).tokens) == 3


def test_a_q8_0_cache_refuses_a_drafts_unfit_heads(pair, tmp_path):
    target, spec = pair()[0], replace(FEATURES["plain"].spec, head_size=16, rope=Rope(16, 1e3))
    draft = draft_gguf(target, spec).write(tmp_path / "draft.gguf")
    with refused("q8_0 cannot hold"):
        dg.Engine(target, draft, cache_type="q8_0", threads=1)


@pytest.mark.parametrize("flash", [None, True])
def test_a_q8_0_cache_refuses_a_targets_unfit_heads(flash, tmp_path):
    model = targets.Model("llama", targets.Sizes(hidden=64, layers=4, ffn=128, head=24))
    target = model.write(tmp_path / "t.gguf")
    with refused("--cache-type f16"):
        dg.Engine(target, cache_type="q8_0", flash_attention=flash, threads=1)
    engine = dg.Engine(target, cache_type="q8_0", flash_attention=False, threads=1)
    assert len(engine.generate([300], max_tokens=3).tokens) == 3


def test_caches_that_would_not_fit_in_memory(pair, monkeypatch):
    # The system would grant the memory, and kill the process once it is used.
    monkeypatch.setattr("dflash_gguf.runtime.loading.memory.free_memory", lambda: 1 << 26)
    target, draft = pair()
    with refused("^context: .* memory"):
        dg.Engine(target, context=1 << 17)
    with refused("^draft_context: .* memory"):
        dg.Drafter(draft, target, draft_context=1 << 18)


@needs_our_kernels
def test_weights_that_would_not_fit_repacked_run_from_the_file(pair, monkeypatch):
    target, draft = pair()
    options = {"threads": 1, "context": 16, "width": 4}
    expected = dg.Engine(target, draft, kernels="ggml", **options).generate([300]).tokens
    monkeypatch.setattr("dflash_gguf.runtime.loading.memory.free_memory", lambda: 1 << 19)
    with pytest.warns(dg.DFlashWarning, match="too little memory"):
        engine = dg.Engine(target, draft, **options)
    assert scheduler_of(engine).target.compute.kernels is None
    assert engine.generate([300]).tokens == expected


def test_bad_arguments_to_a_target(pair):
    for capture in ([LAYERS + 1], [-2], [0, 0], ["0"], 3):
        with refused("^capture"):
            dg.Target(pair()[0], capture=capture)
    with dg.Target(pair()[0], context=8, threads=1) as target:
        for arguments in [([],), ([VOCAB],), ([300] * 9,), ([300], 0), ([300], 2), ("ab",), (3,)]:
            with refused("tokens|outputs"):
                target.feed(*arguments)
        with refused("^length"):
            target.rewind(1)
        with refused("^prompt"):
            target.tokenize(b"bytes")
        target.feed([300] * 8)
        with refused("context of 8"):
            target.feed([300])
    with refused("closed"):
        target.feed([300])


def test_bad_arguments_to_a_drafter(pair):
    drafter = dg.Drafter(*pair()[::-1], threads=1)
    for features in (np.zeros((2, 5)), np.zeros(128), "text", [[1], [1, 2]], {}):
        with refused("^features"):
            drafter.append(features, [0, 1])
    with refused("^positions"):
        drafter.append(np.zeros((1, 128)), 0)
    for options in ({"anchor": VOCAB}, {"width": 1}, {"width": 65}, {"position": -1}):
        with refused(f"^{next(iter(options))}"):
            drafter.propose(**{"anchor": 300} | options)


def test_a_stale_capture_is_an_error(engine):
    engine.generate([300] * 9, max_tokens=1)
    scheduler = scheduler_of(engine)
    context, draft = scheduler.target.context, scheduler.draft.model.caches[0]
    with pytest.raises(ValueError, match="stale"):
        draft.append(context.features(range(9)), range(9))
    context.decode([(0, [300], 9, 1)])
    with pytest.raises(IndexError, match="no row 8"):
        context.features([8])
    context.clear()
    with pytest.raises(RuntimeError, match="did not show"):
        context.features([0])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "no such file"),
        ("{% for m in messages %}", "Unexpected"),
        ("chatml", "never mentions"),
    ],
)
def test_a_bad_template_file_is_refused_at_load(text, cause, open_engine, tmp_path):
    if text:
        (tmp_path / "own.jinja").write_text(text)
    with refused(f"own.jinja: .*{cause}"):
        open_engine(chat_template_file=tmp_path / "own.jinja")
