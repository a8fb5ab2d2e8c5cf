"""A borrowed embedding or head computes what it does in the target, however it is stored."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import dflash_gguf as dg
from support.checkpoints import refused
from support.drafts import write_checkpoint
from support.engines import scheduler_of
from support.gguf_edit import Gguf, Tensor
from support.sound import open_draft
from support.targets import HIDDEN, VOCAB, target_io

pytestmark = pytest.mark.filterwarnings("ignore::dflash_gguf.formats.errors.DFlashWarning")

TOKENS = [300, 72, 105]


def draft_logits(draft, target):
    with dg.Drafter(draft, target, threads=1) as drafter:
        with dg.Target(target, capture=drafter.target_layer_ids, threads=1) as model:
            drafter.append(model.feed(TOKENS)[0], range(len(TOKENS)))
        return drafter.logits(65)


def engine_logits(draft, target):
    """The same, from the tensors that libllama lends."""
    with dg.Engine(target, draft, threads=1) as engine:
        engine.generate(TOKENS, max_tokens=1)
        model = scheduler_of(engine).draft.model
        block = model.blocks(model.caches, 8)
        block.propose([65], [len(TOKENS)], 1)
        return block.logits()


@pytest.fixture
def nvfp4(pair, tmp_path):
    """One target twice: with an NVFP4 head and its scale, and with the same head as F32."""
    rng = np.random.default_rng(0)
    raw = np.hstack([np.full((VOCAB, 4), 0x70, "u1"), rng.integers(0, 256, (VOCAB, 32), "u1")])
    head = gguf.dequantize(raw, Type.NVFP4)
    scale = np.float32([0.5 / head.std()])
    file = Gguf.read(pair()[0])
    plain = file.tensor("output.weight", head * scale).write(tmp_path / "plain.gguf")
    file.tensors["output.weight"] = Tensor(head.shape, Type.NVFP4, raw.tobytes())
    return file.tensor("output.scale", scale).write(tmp_path / "scaled.gguf"), plain


@pytest.mark.parametrize("logits", [draft_logits, engine_logits])
def test_a_shared_head_keeps_its_scale(logits, nvfp4, pair):
    scaled, plain = (logits(pair()[1], target) for target in nvfp4)
    np.testing.assert_allclose(scaled, plain, atol=0.3)


@pytest.mark.parametrize(("dialect", "stored"), [("llama.cpp", Type.NVFP4), ("ik", Type.F32)])
def test_a_copied_head_keeps_its_scale(dialect, stored, nvfp4, pair, tmp_path):
    options = {"io": "self-contained", "type": "f32", "dialect": dialect}
    source = write_checkpoint(tmp_path / "source")
    draft = dg.convert_model(source, nvfp4[0], tmp_path / "draft.gguf", **options)
    assert open_draft(draft).tensors["head"].type == stored
    expected = draft_logits(pair()[1], nvfp4[1])
    np.testing.assert_allclose(draft_logits(draft, nvfp4[1]), expected, atol=0.3)


def test_an_embedding_keeps_its_scale(pair, tmp_path):
    target, draft = pair()
    file = Gguf.read(target).tensor("token_embd.weight", target_io(target)[0] * 4)
    scaled = file.tensor("token_embd.scale", np.float32([0.25])).write(tmp_path / "scaled.gguf")
    copy = dg.convert_model(draft, scaled, tmp_path / "copy.gguf", io="self-contained", type="f32")
    logits = [dg.Drafter(*files).logits(65) for files in ((draft, scaled), (copy, target))]
    np.testing.assert_allclose(logits, [dg.Drafter(draft, target).logits(65)] * 2, atol=1e-4)


@pytest.fixture(params=["identity", "explicit"])
def rotated(request, pair, tmp_path):
    signs = np.random.default_rng(0).choice([-1, 1] if request.param == "explicit" else [1], HIDDEN)
    hadamard = np.ones((1, 1))
    while len(hadamard) < 32:
        hadamard = np.block([[hadamard, hadamard], [hadamard, -hadamard]]) / np.sqrt(2)
    file = Gguf.read(pair()[0])
    for name, table in zip(("token_embd", "output"), target_io(pair()[0]), strict=True):
        turned = ((table * signs).reshape(-1, 32) @ hadamard).reshape(table.shape)
        file.tensor(f"{name}.weight", turned.astype(np.float32))
    for key, value in {
        "version": 1,
        "block_size": 32,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": request.param,
        "weight_names": ["output.weight"],
        "inverse_weight_names": ["token_embd.weight"],
    }.items():
        file.key(f"prism.hadamard.{key}", value)
    file.key("prism.hadamard.sign_widths", [32, HIDDEN], "INT32")
    file.key("prism.hadamard.sign_values", [-1] * 32 + signs.tolist(), "INT32")
    return file.write(tmp_path / "rotated.gguf")


@pytest.mark.parametrize("logits", [draft_logits, engine_logits])
def test_a_rotated_basis_is_undone(logits, rotated, pair):
    target, draft = pair()
    # libllama agrees that the two files are one model.
    theirs = [dg.Target(path, threads=1).feed(TOKENS)[1] for path in (rotated, target)]
    np.testing.assert_allclose(*theirs, atol=0.02)
    np.testing.assert_allclose(logits(draft, rotated), logits(draft, target), atol=0.05)


def test_other_engines_are_known_not_to_undo_it(rotated, pair, tmp_path):
    report = dg.validate_draft(pair()[1], rotated, select="P016")
    assert [finding.message for finding in report.findings] == [
        "the target stores its embedding and head Hadamard-rotated"
    ]
    assert (report.engines["llama.cpp"], report.engines["dflash-gguf"]) == ("degraded", "ok")
    own_tables = pair("llama", "own_embedding_and_head")[1]
    assert dg.validate_draft(own_tables, rotated).engines["llama.cpp"] == "ok"
    with refused("Hadamard-rotated basis"):
        dg.convert_model(pair()[1], rotated, tmp_path / "copy.gguf", io="self-contained")


def test_rows_beyond_the_vocabulary_are_never_guessed(pair, tmp_path):
    target, draft = pair()
    padded = np.vstack([target_io(target)[1], np.full((8, HIDDEN), 9, np.float32)])
    path = Gguf.read(target).tensor("output.weight", padded).write(tmp_path / "padded.gguf")
    expected = dg.Drafter(draft, target).logits(65)
    np.testing.assert_array_equal(dg.Drafter(draft, path).logits(65), expected)
