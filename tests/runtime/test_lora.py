"""A LoRA adapter on the target."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import dflash_gguf as dg
from support.checkpoints import refused
from support.commands import invoke
from support.engines import scheduler_of
from support.gguf_edit import Gguf
from support.heads import write_head_pair
from support.llama_peer import adapted_logits
from support.logits import recorded_logits
from support.native import needs_our_kernels
from support.scripts import Chains, some_tokens

PROMPT = some_tokens(30)


def adapter_for(target, rank=8, kind=Type.F32):
    """Of every matrix in its four layers, and of its output."""
    base, rng = Gguf.read(target), np.random.default_rng(0)
    file = Gguf().key("general.architecture", base.entries["general.architecture"].value)
    file.key("general.type", "adapter").key("adapter.type", "lora").key("adapter.lora.alpha", 4.0)
    for name, tensor in base.tensors.items():
        if len(tensor.shape) > 1 and not any(
            part in name for part in ("embd", "conv", "bias", "blk.4.")
        ):
            *experts, rows, columns = tensor.shape
            for half, shape in (("a", (rank, columns)), ("b", (rows, rank))):
                values = rng.normal(0, 0.1, (*experts, *shape)).astype(np.float32)
                file.tensor(f"{name}.lora_{half}", values, kind)
    return file


def logits_of(engine, **request):
    with recorded_logits() as seen:
        tokens = engine.generate(PROMPT, **{"max_tokens": 1} | request).tokens
    return tokens, np.array(seen[0])


@pytest.mark.parametrize(("rank", "kind"), [(8, Type.F32), (16, Type.F16), (4, Type.F32)])
@pytest.mark.parametrize("architecture", ["llama", "qwen3moe", "qwen35"])
def test_logits_agree_with_libllamas(architecture, rank, kind, pair, tmp_path):
    target, _ = pair(architecture)
    adapter = adapter_for(target, rank, kind).write(tmp_path / "lora.gguf")
    [expected], plain = [adapted_logits(target, adapter, PROMPT)], dg.Engine(target, threads=1)
    assert np.abs(logits_of(plain)[1] - expected).max() > 1
    np.testing.assert_allclose(
        logits_of(dg.Engine(target, lora=adapter, threads=1))[1][0], expected, atol=0.06
    )


@needs_our_kernels
@pytest.mark.parametrize("architecture", ["llama", "qwen3moe", "qwen35"])
def test_it_runs_on_our_kernels_with_the_same_bits_at_any_width(architecture, pair, tmp_path):
    target, draft = pair(architecture)
    adapter = adapter_for(target, kind=Type.F16).write(tmp_path / "lora.gguf")
    engine = dg.Engine(target, draft, lora=adapter, threads=2)
    assert scheduler_of(engine).target.context.exact
    truth, plain = logits_of(engine, width=1, max_tokens=20)
    Chains(PROMPT + truth).install(engine)
    np.testing.assert_array_equal(logits_of(engine, max_tokens=20)[1], plain)


def test_the_commands_apply_it_also_beside_a_head(tmp_path):
    target, _ = write_head_pair(tmp_path, "inside")
    adapter = adapter_for(target).write(tmp_path / "lora.gguf")
    run = ["run", "-m", target, "--raw", "Hi", "--max-tokens", 9, "--threads", 1]
    texts = [invoke(*run, *more).stdout for more in ([], ["--lora", adapter])]
    adapted = dg.Engine(target, "none", lora=adapter, threads=1)
    assert texts[0] != texts[1]
    assert texts[1].strip() == adapted.generate("Hi", raw=True, max_tokens=9).text.strip()


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda f: f.key("general.architecture", "qwen3"), "for a qwen3 model"),
        (lambda f: f.drop("general.type"), "not a LoRA adapter"),
        (lambda f: f.drop("blk.0.attn_q.weight.lora_b"), "missing one component"),
        (lambda f: f.tensor("blk.0.attn_q.weight.lora_a", (8, 96)), "incorrect shape"),
        (lambda f: f.key("adapter.lora.alpha", "four"), "it aborts"),
        (lambda f: f.key("adapter.alora.invocation_tokens", [5]), "activated LoRA"),
    ],
)
def test_an_adapter_that_does_not_fit_gets_one_error(spoil, said, files, tmp_path):
    adapter = spoil(adapter_for(files[0])).write(tmp_path / "lora.gguf")
    with refused(f"lora.gguf: .*{said}"):
        dg.Engine(files[0], lora=adapter, threads=1)


def test_a_folder_or_a_missing_file_is_refused(files, tmp_path):
    for path, said in ((tmp_path, "convert_lora_to_gguf"), (tmp_path / "gone.gguf", "gone.gguf")):
        with refused(said):
            dg.Engine(files[0], lora=path)


def test_a_prompt_cache_is_for_one_adapter(pair, tmp_path):
    def cached(adapter):
        with dg.Engine(target, lora=adapter, threads=1, prompt_cache=tmp_path) as engine:
            return engine.generate(some_tokens(100), max_tokens=1).stats.cached_tokens

    target, _ = pair()
    first, second = (adapter_for(target, rank).write(tmp_path / f"{rank}.gguf") for rank in (8, 16))
    assert [cached(adapter) for adapter in (None, first, second, first)] == [0, 0, 0, 99]
