import json

import pytest
from click.testing import CliRunner

from dflash_gguf.cli.main import main
from dflash_gguf.formats.dialects import DIALECTS
from support.defects import Defect


def inspect(tmp_path, *flags, **draft):
    path, _ = Defect("", "", **draft).write(tmp_path)
    return CliRunner().invoke(main, ["inspect", str(path), *flags], catch_exceptions=False)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_json_is_the_same_in_every_dialect(dialect, tmp_path):
    shown = json.loads(inspect(tmp_path, "--json", spec="dflash2", dialect=dialect).stdout)
    expected = {
        "dialect": dialect,
        "variant": "dflash2",
        "block_size": 8,
        "mask_token_id": 259,
        "target_layer_ids": [0, 2],
        "rope_theta": 1000,
    }
    assert {key: shown[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("spec", "line"),
    [
        ("sliding_and_full", "layers 1 x window 6, causal; 1 x full, bidirectional"),
        ("dspark_rnn", "markov rank 32, kind rnn, confidence none"),
        ("softcap", "softcap 5"),
        ("yarn", "factor 8, yarn original context 256"),
    ],
)
def test_table_shows_what_is_unusual(spec, line, tmp_path):
    table = " ".join(inspect(tmp_path, spec=spec).stdout.split())
    assert line in table
    assert "laguna" not in table


def test_faults_and_names_are_shown_as_text(tmp_path):
    result = inspect(tmp_path, draft=lambda g: g.key("general.name", "\x1b[2J").drop("fc.weight"))
    assert result.exit_code == 0
    assert r"\x1b[2J" in result.stdout
    assert "faults" in result.stdout


def test_draft_without_sizes_is_refused(tmp_path):
    result = inspect(tmp_path, draft=lambda g: g.drop(".embedding_length"))
    assert result.exit_code == 2
    assert "embedding_length is missing" in result.stderr
