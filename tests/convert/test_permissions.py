import os
import stat

import pytest

import dflash_gguf as dg
from dflash_gguf.convert.output import staged
from dflash_gguf.convert.permissions import permitted_mode
from support.drafts import write_checkpoint


@pytest.fixture
def source(tmp_path):
    (tmp_path / "outer/inner").mkdir(parents=True)
    (path := tmp_path / "outer/inner/weights").touch()
    for part in (path, path.parent, path.parents[1]):
        part.chmod(0o755)
    return path


def test_a_private_file_is_private_from_its_first_byte(source, tmp_path):
    source.chmod(0o600)
    with staged(tmp_path / "out.gguf", False, inputs=[source]) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == 0o600


def test_a_private_folder_counts_unless_the_output_is_in_it_too(source, tmp_path):
    (tmp_path / "outer").chmod(0o700)
    (link := tmp_path / "link").symlink_to(source)
    assert permitted_mode([source], tmp_path / "outer/out.gguf") == 0o666
    assert permitted_mode([source], tmp_path / "out.gguf") == 0o600
    assert permitted_mode([link], tmp_path / "out.gguf") == 0o600


def test_one_groups_right_to_read_does_not_pass_to_another(source, tmp_path, monkeypatch):
    source.chmod(0o640)
    assert permitted_mode([source], tmp_path / "out.gguf") == 0o660
    monkeypatch.setattr(os, "getegid", lambda: source.stat().st_gid + 1)
    assert permitted_mode([source], tmp_path / "out.gguf") == 0o600


def test_a_private_checkpoint_is_never_written_for_others_to_read(files, tmp_path):
    (folder := write_checkpoint(tmp_path / "draft")).chmod(0o700)
    (folder / "model.safetensors").chmod(0o644)
    seen = set()

    def look(*_):
        seen.update(stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob(".*.partial"))

    output = dg.convert_model(folder, files[0], tmp_path / "out.gguf", progress=look)
    assert seen == {stat.S_IMODE(output.stat().st_mode)} == {0o600}
