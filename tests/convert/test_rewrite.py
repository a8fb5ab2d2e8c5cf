"""GGUF to GGUF."""

import pytest

from dflash_gguf.convert import convert_model
from dflash_gguf.convert.conversion import WRITABLE_DIALECTS
from dflash_gguf.formats.errors import DFlashWarning
from support.checkpoints import raw, refused, stored
from support.drafts import FEATURES, write_checkpoint
from support.gguf_edit import draft_gguf
from support.sound import open_draft
from support.targets import write_target

pytestmark = pytest.mark.filterwarnings("ignore::dflash_gguf.formats.errors.DFlashWarning")


@pytest.mark.parametrize(
    "name",
    [
        "plain",
        "sliding_and_full",
        "yarn_betas",
        "dflash2",
        "dspark_reduced",
        "laguna",
        "biases",
        "lilicorr",
        "gemma4",
    ],
)
def test_a_tour_of_the_dialects_changes_no_byte(tmp_path, target, name):
    options = {"target": target, "allow_unsupported": True}
    source = write_checkpoint(tmp_path / "draft", name)
    first = path = convert_model(source, output=tmp_path / "first.gguf", type="q4_0", **options)
    for dialect in reversed(WRITABLE_DIALECTS):
        path = convert_model(path, output=tmp_path / f"{dialect}.gguf", dialect=dialect, **options)
        assert (open_draft(path).dialect, open_draft(path).spec) == (dialect, FEATURES[name].spec)
        assert raw(stored(first)).items() <= raw(stored(path)).items()
    assert path.read_bytes() == first.read_bytes()


def test_an_early_file_is_brought_up_to_date(target, out, tmp_path):
    early = draft_gguf(target, "plain", "llama.cpp-early").write(tmp_path / "early.gguf")
    draft = open_draft(convert_model(early, None, out))
    assert (draft.dialect, draft.spec) == ("llama.cpp", FEATURES["plain"].spec)
    assert raw(stored(out)) == raw(stored(early))


def test_a_gemma_target_supplies_the_scale_that_iks_converter_omits(out, tmp_path):
    gemma = write_target(tmp_path / "gemma.gguf", "gemma4")
    theirs = draft_gguf(gemma, "plain", "ik").write(tmp_path / "theirs.gguf")
    with pytest.warns(DFlashWarning, match="--embedding-scale 1"):
        assert open_draft(convert_model(theirs, gemma, out)).spec.embedding_scale == 8
    unscaled = convert_model(theirs, gemma, out, embedding_scale=1, force=True)
    assert open_draft(convert_model(unscaled, gemma, tmp_path)).spec.embedding_scale == 1


def test_the_tokenizer_comes_from_the_source_if_it_has_one(source, target, out, tmp_path):
    ik = convert_model(convert_model(source, target, out), None, tmp_path, dialect="ik")
    assert ik.name == "draft-ik.gguf"
    assert open_draft(ik).vocabulary.tokens == open_draft(out).vocabulary.tokens
    with refused("--target"):
        convert_model(convert_model(ik, None, tmp_path, dialect="lucebox"), None, tmp_path)


def test_a_type_quantises_a_gguf_as_it_would_the_checkpoint(source, target, out, tmp_path):
    convert_model(source, target, out, type="f32")
    direct = convert_model(source, target, tmp_path / "a.gguf", type="q8_0")
    assert convert_model(out, None, tmp_path, type="q8_0").read_bytes() == direct.read_bytes()


def test_flags_correct_a_file(source, target, out, tmp_path):
    convert_model(source, target, out)
    spec = open_draft(
        convert_model(out, None, tmp_path, mask_token_id=9, target_layers=[1, 2])
    ).spec
    assert (spec.mask_token_id, spec.target_layer_ids) == (9, (1, 2))
    with refused("takes 2 layers, not 1"):
        convert_model(out, None, tmp_path, target_layers=[1])


def test_a_file_without_its_mask_id_needs_the_flag(source, target, out, tmp_path):
    data = convert_model(source, target, out).read_bytes()
    out.write_bytes(data.replace(b"mask_token_id", b"misc_token_id"))
    with refused("--mask-token-id"):
        convert_model(out, None, tmp_path)
    assert open_draft(convert_model(out, None, tmp_path, mask_token_id=9)).spec.mask_token_id == 9


def test_another_target_of_the_same_size_warns(source, target, out, tmp_path):
    other = write_target(tmp_path / "other.gguf", seed=1)
    with pytest.warns(DFlashWarning, match="other embedding weights"):
        convert_model(convert_model(source, target, out), other, tmp_path)


def test_swapped_files_are_noticed(source, target, out, tmp_path):
    with refused("swapped"):
        convert_model(target, convert_model(source, target, out), tmp_path)
