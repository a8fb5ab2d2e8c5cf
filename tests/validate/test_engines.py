from dataclasses import replace

import pytest

from dflash_gguf.formats.draft.dialects import DIALECTS
from dflash_gguf.formats.draft.spec import Layer, Selector
from dflash_gguf.formats.errors import DFlashError
from dflash_gguf.formats.target.file import read_target
from dflash_gguf.validate import ENGINES, check_draft, verdict
from support.defects import CONTRACT_DEFECTS, FILE_DEFECTS, PLAIN
from support.drafts import FEATURES
from support.gguf_edit import Gguf, draft_gguf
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
    "llama3_rope": "orrd",
    "unrotated_layer": "oddd",
    "lilicorr": "orrd",
    "capture_norms": "rrro",
    "gemma4": "orrr",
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
    untapped = read_target(write_target(tmp_path / "qwen2.gguf", "qwen2"))
    for spec, file, reason in (
        (PLAIN, untapped, "layers of a qwen2"),
        (FEATURES["last_layer"].spec, read_target(target), "last layer"),
    ):
        assert reason in verdict("llama.cpp", spec, "llama.cpp", file).reasons[0]
        assert verdict("dflash-gguf", spec, "llama.cpp", file).status == "ok"


FOR_GEMMA = replace(
    PLAIN,
    mask_token_id=4,
    target_layer_ids=(1, 8, 14, 21, 27),
    embedding_scale=8.0,
    layers=(Layer(2048, True), Layer()),
)
FOR_QWEN = replace(PLAIN, mask_token_id=248070, target_layer_ids=(1, 8, 15, 22, 29))


@pytest.mark.parametrize(
    ("architecture", "spec", "status", "reason"),
    [
        ("gemma4", FOR_GEMMA, "degraded", "the window is per block"),
        ("gemma4", replace(FOR_GEMMA, layers=PLAIN.layers), "degraded", "a window of 2048"),
        ("gemma4", replace(FOR_GEMMA, mask_token_id=9), "degraded", "mask id, not 9"),
        ("gemma4", replace(FOR_GEMMA, embedding_scale=1.0), "degraded", "scales the embedding"),
        (
            "gemma4",
            replace(FOR_GEMMA, target_layer_ids=(1, 8, 14, 20, 27)),
            "degraded",
            "captures layers (1, 8, 14, 21, 27), not",
        ),
        ("qwen35", replace(FOR_QWEN, target_layer_ids=(1, 8)), "refused", "5 layers, not 2"),
        ("llama", FOR_QWEN, "refused", "does not start on a llama target"),
        ("gpt-oss", FOR_QWEN, "refused", "does not start on a gpt-oss target"),
        ("qwen3", FOR_QWEN, "refused", "ignores the draft"),
    ],
)
def test_lucebox_goes_by_the_target(architecture, spec, status, reason, tmp_path):
    target = read_target(write_target(tmp_path / "t.gguf", architecture, layers=30))
    found = verdict("lucebox", spec, "lucebox", target)
    assert found.status == status
    assert reason in found.reasons[-1]


def test_lucebox_refuses_an_mtp_layer_and_a_tied_head(tmp_path):
    def reasons(edit):
        file = Gguf.read(write_target(tmp_path / "t.gguf", "qwen35", layers=30))
        target = read_target(edit(file).write(tmp_path / "t.gguf"))
        return "".join(verdict("lucebox", FOR_QWEN, "lucebox", target).reasons)

    assert reasons(lambda g: g) == ""
    assert "MTP" in reasons(lambda g: g.key(".block_count", 31).key(".nextn_predict_layers", 1))
    assert "tied head" in reasons(lambda g: g.drop("output.weight"))


@pytest.mark.parametrize(
    ("feature", "dialect", "pull_request"),
    [("plain", "llama.cpp", "2370"), ("dflash2", "llama.cpp", "2345"), ("dflash2", "ik", "2345")],
)
def test_a_refusal_names_the_revision_that_lifts_it(feature, dialect, pull_request):
    assert pull_request in verdict("ik", FEATURES[feature].spec, dialect).reasons[0]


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
    assert check_draft(file.write(tmp_path / "a.gguf"), target).engines[dialect] == "ok"
    assert check_draft(edit(file).write(tmp_path / "b.gguf"), target).engines[dialect] == status


def test_a_refusal_is_an_error_only_for_the_chosen_engine(target, tmp_path):
    draft = draft_gguf(target, dialect="ik").write(tmp_path / "my draft.gguf")
    assert check_draft(draft).ok
    assert check_draft(draft, engine="ik", strict=True).ok
    (finding,) = check_draft(draft, engine="llama.cpp").failures
    assert finding.code == "E001"
    assert f"convert '{draft}' --target TARGET --dialect llama.cpp" in finding.fix


def test_a_draft_without_sizes_is_offered_no_rewrite(tmp_path):
    gemma = write_target(tmp_path / "gemma.gguf", "gemma4")
    draft = draft_gguf(gemma).drop(".block_count").write(tmp_path / "draft.gguf")
    (finding,) = check_draft(draft, gemma, engine="lucebox", select="E").findings
    assert finding.fix.startswith("Mend the other findings")


def test_fix_names_engines_that_have_the_feature(target, tmp_path):
    draft = draft_gguf(target, "sliding_and_full").write(tmp_path / "draft.gguf")
    report = check_draft(draft, engine="llama.cpp")
    assert report.ok
    assert [(f.code, f.fix) for f in report.findings] == [("E002", "Run it in dflash-gguf")]


def test_unknown_engine_is_refused(target):
    with pytest.raises(DFlashError, match="no such engine"):
        check_draft(target, engine="vllm")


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
    expected = [check_draft(path).engines["llama.cpp"] != "refused" for path in paths]
    assert [name for name, a, b in zip(files, loads, expected, strict=True) if a != b] == []
    assert 30 < sum(loads) < len(loads) - 30
