from dataclasses import replace

import pytest

from dflash_gguf.formats.dialects import DIALECTS
from dflash_gguf.formats.errors import DFlashError
from dflash_gguf.formats.spec import Selector
from dflash_gguf.formats.target_file import open_target
from dflash_gguf.validate import ENGINES, validate_draft, verdict
from support.defects import CONTRACT_DEFECTS, FILE_DEFECTS, PLAIN
from support.drafts import FEATURES
from support.gguf_edit import draft_gguf
from support.load_gguf import load_outcomes
from support.targets import write_target

# llama.cpp, ik, buun and lucebox: o(k), d(egraded) or r(efused).
MATRIX = {
    "plain": "oooo",
    "sliding_and_full": "dodd",
    "all_sliding": "oodd",
    "bidirectional_sliding": "oddd",
    "causal_full": "oddd",
    "biases": "rord",
    "sinks": "oord",
    "partial_rotary": "oood",
    "yarn": "oood",
    "yarn_betas": "dddd",
    "yarn_untruncated": "dddd",
    "value_scale": "oodd",
    "embedding_scale": "oddd",
    "softcap": "oooo",
    "gelu": "oddd",
    "own_embedding": "oddd",
    "own_head": "ordd",
    "own_embedding_and_head": "oodd",
    "reduced_vocabulary": "orrd",
    "dflash2": "orrd",
    "dspark_confidence": "oord",
    "dspark_gated": "rrrd",
    "dspark_rnn": "rrrd",
    "laguna": "rord",
}


@pytest.mark.parametrize("feature", MATRIX)
def test_feature_matrix(feature):
    # A mask id that lucebox has built in.
    spec = replace(FEATURES[feature].spec, mask_token_id=4)
    statuses = [verdict(name, spec, name).status[0] for name in ENGINES]
    assert "".join(statuses) == MATRIX[feature] + "o"


def test_each_engine_reads_its_own_dialects():
    readers = {
        dialect: [name for name in ENGINES if verdict(name, PLAIN, dialect).status != "refused"]
        for dialect in DIALECTS
    }
    assert readers == {
        "llama.cpp": ["llama.cpp", "dflash-gguf"],
        "llama.cpp-early": ["dflash-gguf"],
        "ik": ["ik", "buun", "lucebox", "dflash-gguf"],
        "buun": ["ik", "buun", "lucebox", "dflash-gguf"],
        "lucebox": ["lucebox", "dflash-gguf"],
    }


def test_llama_cpp_needs_a_target_that_exposes_the_layers(target, tmp_path):
    untapped = open_target(write_target(tmp_path / "qwen2.gguf", "qwen2"))
    for spec, file, reason in (
        (PLAIN, untapped, "layers of a qwen2"),
        (FEATURES["last_layer"].spec, open_target(target), "last layer"),
    ):
        assert reason in verdict("llama.cpp", spec, "llama.cpp", file).reasons[0]
        assert verdict("dflash-gguf", spec, "llama.cpp", file).status == "ok"


def test_lucebox_ignores_the_files_layers_and_mask(tmp_path):
    gemma = open_target(write_target(tmp_path / "gemma.gguf", "gemma4", layers=8))
    fitting = replace(PLAIN, mask_token_id=4, target_layer_ids=(1, 5), embedding_scale=8.0)
    assert verdict("lucebox", fitting, "lucebox", gemma).status == "ok"
    assert verdict("lucebox", PLAIN, "lucebox", gemma).reasons == (
        "it captures layers (1, 5), not (0, 2)",
        "it uses a built-in mask id, not 259",
    )


@pytest.mark.parametrize(
    ("feature", "dialect", "edit", "status"),
    [
        ("all_sliding", "llama.cpp", lambda g: g.drop(".attention.causal"), "degraded"),
        ("yarn_attention_factor", "ik", lambda g: g.drop(".rope.scaling.attn_factor"), "degraded"),
        ("laguna", "ik", lambda g: g.key(".attention.causal", False), "refused"),
        ("plain", "ik", lambda g: g.key("tokenizer.ggml.add_bos_token", True), "refused"),
    ],
)
def test_verdict_follows_the_file(feature, dialect, edit, status, target, tmp_path):
    file = draft_gguf(target, feature, dialect)
    assert validate_draft(file.write(tmp_path / "a.gguf"), target).engines[dialect] == "ok"
    assert validate_draft(edit(file).write(tmp_path / "b.gguf"), target).engines[dialect] == status


def test_a_refusal_is_an_error_only_for_the_chosen_engine(target, tmp_path):
    draft = draft_gguf(target, dialect="ik").write(tmp_path / "my draft.gguf")
    assert validate_draft(draft).ok
    assert validate_draft(draft, engine="ik", strict=True).ok
    (finding,) = validate_draft(draft, engine="llama.cpp").failures
    assert finding.code == "E001"
    assert f"convert '{draft}' --target TARGET --dialect llama.cpp" in finding.fix


def test_fix_names_engines_that_have_the_feature(target, tmp_path):
    draft = draft_gguf(target, "sliding_and_full").write(tmp_path / "draft.gguf")
    report = validate_draft(draft, engine="llama.cpp")
    assert report.ok
    assert [(f.code, f.fix) for f in report.findings] == [("E002", "Run it in dflash-gguf")]


def test_unknown_engine_is_refused(target):
    with pytest.raises(DFlashError, match="no such engine"):
        validate_draft(target, engine="vllm")


def test_llama_cpp_verdict_agrees_with_libllama(target, tmp_path):
    specs = {name: case.spec for name, case in FEATURES.items()}
    specs["wide selector"] = replace(PLAIN, selector=Selector(3, 16, 32, 8))
    specs["both heads"] = replace(specs["dspark"], selector=specs["dflash2"].selector)
    files = {name: draft_gguf(target, spec) for name, spec in specs.items()}
    files |= {dialect: draft_gguf(target, dialect=dialect) for dialect in DIALECTS}
    # libllama loads these, and aborts or reads out of bounds only when it computes a block.
    fail_later = ("F011", "F014")
    for defect in (*FILE_DEFECTS, *CONTRACT_DEFECTS):
        if defect.dialect == "llama.cpp" and defect.code not in fail_later and not defect.cut:
            files[str(defect)] = defect.draft(draft_gguf(target, defect.spec, kind=defect.kind))
    paths = [file.write(tmp_path / f"{i}.gguf") for i, file in enumerate(files.values())]
    loads = [outcome == "loads" for outcome in load_outcomes(paths, target)]
    expected = [validate_draft(path).engines["llama.cpp"] != "refused" for path in paths]
    assert [name for name, a, b in zip(files, loads, expected, strict=True) if a != b] == []
    assert 30 < sum(loads) < len(loads) - 30
