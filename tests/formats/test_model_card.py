import pytest

import dflash_gguf as dg
from dflash_gguf.formats.checkpoint.model_card import card_entries
from dflash_gguf.formats.gguf.header import read_header
from support.drafts import write_checkpoint

CARD = "---\nlicense: mit\nbase_model:\n- Qwen/Qwen3-4B\ntags: [é]\n---\n\n# A draft\n\n---\n"
KEYS = {
    "general.license": "mit",
    "general.base_model.count": 1,
    "general.base_model.0.name": "Qwen3-4B",
    "general.base_model.0.organization": "Qwen",
    "general.base_model.0.repo_url": "https://huggingface.co/Qwen/Qwen3-4B",
}


def keys(folder, *base_model):
    return {key: entry.value for key, entry in card_entries(folder, *base_model).items()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_card_in_any_usual_encoding(encoding, line_end, tmp_path):
    (tmp_path / "README.md").write_bytes(CARD.replace("\n", line_end).encode(encoding))
    assert keys(tmp_path, "other/model") == KEYS


@pytest.mark.parametrize(
    "card",
    [
        "# No front matter\nlicense: mit\n",
        "---\nlicense: null\nlicense_name: ~\n---\n",
        "---\n- a list\n---\n",
        "---\nlicense: {a: b}\nbase_model: /home/me/model\n---\n",
        '---\nlicense: "\\e[2J"\n---\n',
        "---\nlicense: !!python/object/apply:os.getcwd []\n---\n",
    ],
)
def test_what_is_no_licence_or_model_is_left_out(card, tmp_path):
    (tmp_path / "README.md").write_text(card)
    assert keys(tmp_path) == {}


@pytest.mark.parametrize("value", ["[", r'"\UFFFFFFFF"', r'"\U00110000"'])
def test_without_a_usable_card_the_config_names_the_base_model(value, tmp_path):
    unlicensed = {key: value for key, value in KEYS.items() if key != "general.license"}
    assert keys(tmp_path, "Qwen/Qwen3-4B") == unlicensed
    (tmp_path / "README.md").write_text(f"---\nlicense: {value}\n---\n")
    with pytest.warns(dg.DFlashWarning, match="not valid YAML"):
        assert keys(tmp_path, "Qwen/Qwen3-4B") == unlicensed


def test_the_keys_reach_the_file_and_survive_a_rewrite(files, tmp_path):
    source = write_checkpoint(tmp_path / "draft")
    (source / "README.md").write_text(CARD, "utf-8")
    first = dg.convert_model(source, files[0], tmp_path / "first.gguf")
    for path in (first, dg.convert_model(first, files[0], tmp_path / "ik.gguf", dialect="ik")):
        assert read_header(path).metadata.items() >= KEYS.items()
