"""Checkpoints as people have them on disk."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from safetensors.torch import load_file
from safetensors.torch import save_file as save_torch

from dflash_gguf.formats.checkpoint.draft import open_checkpoint
from dflash_gguf.formats.hub.resolve import resolve_checkpoint
from support.checkpoints import edit_tensors, raw, refused
from support.drafts import write_checkpoint

CONFIG, WEIGHTS = "config.json", "model.safetensors"
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
HTML = b"\n<!DOCTYPE html><html><body>Sign in</body></html>"


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "draft")


def take_tensors(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    (folder / WEIGHTS).unlink()
    return tensors


def shard(folder, names, index=False, save=save_torch):
    tensors = take_tensors(folder)
    homes = {name: names[i % len(names)] for i, name in enumerate(tensors)}
    for file in names:
        save({name: t for name, t in tensors.items() if homes[name] == file}, folder / file)
    if index:
        (folder / f"{index}.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


def resave_config(encoding, line_end="\n", tail="}"):
    def arrange(folder):
        text = (folder / CONFIG).read_text().removesuffix("}") + tail
        (folder / CONFIG).write_bytes(text.replace("\n", line_end).encode(encoding))
        return folder

    return arrange


def hub_cache(folder):
    repo = folder.parent / "models--owner--draft"
    snapshot = repo / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    folder.rename(repo / "blobs")
    for blob, name in enumerate((CONFIG, WEIGHTS)):
        (repo / "blobs" / name).rename(repo / "blobs" / str(blob))
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    return snapshot


def with_clutter(folder):
    shard(folder, ["draft.safetensors"])
    for name in ("._draft.safetensors", "optimizer.safetensors", "training_args.bin"):
        (folder / name).write_bytes(b"not weights")
    return folder


NUMBERED = [f"model-0000{i}-of-00003.safetensors" for i in (1, 2, 3)]
FORMS = {
    "bom": resave_config("utf-8-sig"),
    "crlf": resave_config("utf-8", "\r\n"),
    "utf-16": resave_config("utf-16", "\r\n"),
    "trailing comma": resave_config("utf-8", tail=",}"),
    "prefix": lambda f: edit_tensors(f, lambda t: {f"model.{k}": v for k, v in t.items()}),
    "another name, with clutter": with_clutter,
    "indexed shards": lambda f: shard(f, ["a_1.safetensors", "b.safetensors"], WEIGHTS),
    "shards without an index": lambda f: shard(f, NUMBERED),
    "shards from zero": lambda f: shard(f, [f"m-{i}-of-2.safetensors" for i in (0, 1)]),
    "one shard named": lambda f: shard(f, NUMBERED) / NUMBERED[1],
    "the index named": lambda f: shard(f, NUMBERED, WEIGHTS) / f"{WEIGHTS}.index.json",
    "pickle": lambda f: shard(f, ["pytorch_model.bin"], save=torch.save),
    "wrapped pickle": lambda f: shard(f, ["w.pt"], save=lambda t, p: torch.save({"model": t}, p)),
    "hub cache": hub_cache,
    "weights in the hub cache named": lambda f: hub_cache(f) / WEIGHTS,
    "spaces and accents": lambda f: f.rename(f.with_name("mon modèle [v2] 草稿")),
    "weights named": lambda f: f / WEIGHTS,
    "config named": lambda f: f / CONFIG,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_like_the_clean_checkpoint(folder, form):
    clean = open_checkpoint(folder)
    expected = raw(clean.weights)
    found = open_checkpoint(FORMS[form](folder))
    assert (found.spec, raw(found.weights)) == (clean.spec, expected)


def test_the_hub_cache_gives_the_id_and_commit(folder):
    location = resolve_checkpoint(hub_cache(folder) / WEIGHTS)
    assert (location.name, location.revision) == ("owner/draft", "a" * 40)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("name", "save"), [(WEIGHTS, save_torch), ("model.pt", torch.save)])
def test_half_precision_keeps_its_values(folder, dtype, name, save):
    tensors = {key: tensor.to(dtype) for key, tensor in take_tensors(folder).items()}
    save(tensors, folder / name)
    fc = open_checkpoint(folder).weights["fc"]
    np.testing.assert_equal(fc.array(3, 9), tensors["fc.weight"][3:9].float().numpy())


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (WEIGHTS, lambda _: LFS, "Git LFS pointer"),
        (CONFIG, lambda _: LFS, "Git LFS pointer"),
        (WEIGHTS, lambda _: HTML, "HTML page"),
        (CONFIG, lambda _: HTML, "HTML page"),
        (WEIGHTS, lambda data: data[:-1], "cut off"),
        (WEIGHTS, lambda data: data[:100], "cut off"),
        (WEIGHTS, lambda _: b"", "cut off"),
        (WEIGHTS, lambda data: bytes(len(data)), "unfinished download"),
        (WEIGHTS, lambda data: (1 << 40).to_bytes(8, "little") + data[8:], "limit of 16 MiB"),
        (WEIGHTS, lambda data: data.replace(b"[64]", b"[65]"), "damaged"),
        (WEIGHTS, lambda _: b"PK\3\4 and no more", "damaged or cut off"),
        (CONFIG, lambda data: data[:-20], "not valid JSON"),
    ],
)
def test_a_bad_download_is_named(folder, name, damage, message):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with refused(f"{name}: .*{message}"):
        open_checkpoint(folder)


@pytest.mark.parametrize("index", [WEIGHTS, False])
def test_a_missing_shard_is_named(folder, index):
    (shard(folder, NUMBERED, index) / NUMBERED[1]).unlink()
    with refused(f"{NUMBERED[1]}: this shard, one of 3, is missing"):
        open_checkpoint(folder)


@pytest.mark.parametrize(("name", "message"), [(WEIGHTS, "no weights"), (CONFIG, "no config.json")])
def test_half_a_checkpoint_is_refused(folder, name, message):
    (folder / name).unlink()
    with refused(message):
        open_checkpoint(folder)


def test_links_copied_out_of_the_cache_are_named(folder, tmp_path):
    shutil.copytree(hub_cache(folder), tmp_path / "copy", symlinks=True)
    with refused("broken link"):
        open_checkpoint(tmp_path / "copy")


def test_an_index_cannot_lead_out_of_its_folder(folder):
    with refused("outside its own folder"):
        open_checkpoint(shard(folder, ["../elsewhere.safetensors"], WEIGHTS))


def test_two_sets_of_weights_need_one_named(folder):
    shutil.copy(shard(folder, ["a.safetensors"]) / "a.safetensors", folder / "b.safetensors")
    with refused("also in a.safetensors. Name the file"):
        open_checkpoint(folder)
    assert open_checkpoint(folder / "b.safetensors").weights["fc"].path.name == "b.safetensors"


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"fc.weight_scale": torch.ones(1)}, "fc.weight_scale is left over"),
        ({"fc.weight": torch.ones(64, 64, dtype=torch.uint8)}, "unquantised weights"),
        ({"fc.weight": torch.ones(64, 128).to(torch.float8_e4m3fn)}, "F8_E4M3"),
    ],
)
def test_packed_weights_are_refused(folder, extra, message):
    save_torch(take_tensors(folder) | extra, folder / WEIGHTS)
    with refused(message):
        open_checkpoint(folder)


def test_too_many_tensors_are_refused(folder, monkeypatch):
    monkeypatch.setattr("dflash_gguf.formats.limits.TENSORS", 10)
    save_file({str(i): np.ones(1, np.float32) for i in range(20)}, folder / WEIGHTS)
    with refused("more than 10 tensors"):
        open_checkpoint(folder)


def test_a_file_that_shrinks_after_opening_is_an_error(folder):
    checkpoint = open_checkpoint(folder)
    (folder / WEIGHTS).write_bytes(b"")
    with refused("cut off"):
        checkpoint.weights["fc"].array()


def test_code_in_a_pickle_never_runs(folder):
    marker = folder / "ran"

    class Payload:
        def __reduce__(self):
            return open, (str(marker), "w")

    torch.save(take_tensors(folder) | {"extra": Payload()}, folder / "pytorch_model.bin")
    with refused("could run code"):
        open_checkpoint(folder)
    assert not marker.exists()


def test_a_pickle_without_torch_names_the_extra(folder, monkeypatch):
    shard(folder, ["pytorch_model.bin"], save=torch.save)
    monkeypatch.setitem(sys.modules, "torch", None)
    with refused(r"dflash-gguf\[torch\]"):
        open_checkpoint(folder)
