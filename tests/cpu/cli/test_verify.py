"""`safe-modules verify`, and the stored formats: those in tests/fixtures must open in every release."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from safe_modules import cli
from safe_modules.fixes.data.repro import transformers as data_repros
from safe_modules.fixes.data.repro.accelerate import batches
from scenarios import patched, stock
from scenarios.saves.jobs import load, save
from scenarios.saves.saving import verify

FIXTURES = Path(__file__).parents[2] / "fixtures" / "format-1"


class _Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURES, tmp_path / "[bold]stored")


def test_format_1_is_whole_and_resumes(stored, capsys):
    code, rows = verify(stored, capsys)
    assert (code, [(row["state"], row["checksums"], row["notes"]) for row in rows]) == (0, [("whole", True, [])] * 3)
    assert patched(load, 2, "cpu", "dcp", stored / "dcp") == [({1}, "")] * 2
    unbroken = stock(batches, 2, "cpu", None)
    assert patched(batches, 2, "cpu", stored / "accelerate", 6) == [seen[6:] for seen in unbroken]


def test_format_1_of_the_length_grouping_resumes(tmp_path):
    unbroken = patched(data_repros.batches, 2, "cpu", tmp_path)
    shutil.copy(FIXTURES / "length_grouping.pt", tmp_path / "checkpoint-18")
    (tmp_path / "checkpoint-18" / "safe_modules_manifest.json").unlink()
    assert patched(data_repros.batches, 2, "cpu", tmp_path, 18) == [seen[18:] for seen in unbroken]


def test_the_table_names_the_damaged_file(stored, capsys):
    shard = next(stored.glob("dcp/__1*"))
    shard.write_bytes(shard.read_bytes()[:-1])
    assert cli.main(["verify", str(stored)]) == 1
    assert f"{shard.name} has" in capsys.readouterr().out


def test_a_manifest_from_a_later_release_is_no_damage(stored, capsys):
    from safe_modules.fixes.saves._manifest import NAME, _own_checksum

    content = {"format": 3}
    (stored / "accelerate" / "6" / NAME).write_text(json.dumps({**content, "crc32": _own_checksum(content)}))
    code, (row,) = verify(stored / "accelerate", capsys)
    assert code == 0 and "later safe_modules" in row["notes"][0]


def test_a_manifest_that_an_editor_saved(stored, capsys):
    for path in stored.rglob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding="utf-8-sig", newline="\r\n")
    assert verify(stored, capsys)[0] == 0


def test_no_pickled_code_runs(tmp_path, capsys):
    for name in (".metadata", "optimizer.pt", "random_states_0.pkl"):
        (tmp_path / name).write_bytes(pickle.dumps(_Payload(tmp_path / "ran")))
    assert len(verify(tmp_path, capsys)[1]) == 1
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("name", "message"), [("absent", "cannot read"), (".", "found no checkpoint")])
def test_a_bad_path(tmp_path, capsys, name, message):
    assert cli.main(["verify", str(tmp_path / name)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("folder", "step", "states"),
    [
        ("format-1-torn/overwrite", 1, ["torn", "whole"]),
        ("format-1-torn/after the last file", 2, ["whole"]),
        ("format-2/whole", 1, ["whole"]),
        ("format-2/torn", 1, ["torn", "whole"]),
    ],
)
def test_stored_saves_load_and_verify(tmp_path, capsys, folder, step, states):
    stored = shutil.copytree(FIXTURES.parent / folder, tmp_path / "stored", copy_function=shutil.copy)
    assert [row["state"] for row in verify(stored, capsys)[1]] == states
    assert [steps for steps, _ in patched(load, 2, "cpu", "save_state", stored)] == [{step}] * 2


LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 180\n"


def _cut(path):
    os.truncate(path, path.stat().st_size - 4)


def _keep_only(folder, *kept):
    for path in (path for path in folder.iterdir() if path.name not in kept):
        path.unlink()


def _as_links(folder):
    for path in list(folder.iterdir()):
        path.symlink_to(path.rename(folder.parent / path.name))


def _through_macos(folder):
    for path in list(folder.iterdir()):
        path.with_name(f"._{path.name}").write_bytes(bytes(4096))


def _split_model(folder, count):
    _keep_only(folder)
    for number in range(1, count + 1):
        save_file({"weight": torch.ones(2)}, folder / f"model-0000{number}-of-00002.safetensors")


def _copy(folder, pattern, name):
    shutil.copy(next(folder.glob(pattern)), folder / name)


def _index(folder, name, shard, alone=False):
    if alone:
        _split_model(folder, 0)
    (folder / name).write_text(json.dumps({"weight_map": {"weight": shard}}))


def _old_torch_format(folder):
    torch.save({"moments": torch.ones(100)}, folder / "optimizer.bin", _use_new_zipfile_serialization=False)


KEPT_FOLDERS = {
    "links": (_as_links, []),
    "a link to nothing": (lambda f: (_as_links(f), (f.parent / "model.safetensors").unlink()), ["model.safetensors"]),
    "a link to a cut file": (lambda f: (_as_links(f), _cut(f / "optimizer.bin")), ["optimizer.bin"]),
    "a link that leads back": (lambda f: (f / "up").symlink_to(".."), []),
    "through macOS": (_through_macos, []),
    "weights only": (lambda f: _keep_only(f, "model.safetensors", "safe_modules_manifest.json"), []),
    "an LFS pointer": (lambda f: (f / "optimizer.bin").write_text(LFS_POINTER), ["optimizer.bin"]),
    "a web page": (lambda f: (f / "optimizer.bin").write_text("<html>"), ["optimizer.bin"]),
    "a model in two files": (lambda f: _split_model(f, 2), []),
    "one file of two": (lambda f: _split_model(f, 1), ["model-00002-of-00002.safetensors"]),
    "numbered from zero": (
        lambda f: (_split_model(f, 1), _copy(f, "model-00001*", "model-00000-of-00002.safetensors")),
        [],
    ),
    "an index's own names": (
        lambda f: _index(f, "model.safetensors.index.json", "part-2.safetensors", alone=True),
        ["part-2.safetensors"],
    ),
    "an index left over": (lambda f: _index(f, "pytorch_model.bin.index.json", "pytorch_model-00001-of-00001.bin"), []),
    "zeros": (lambda f: (f / "ema.pt").write_bytes(bytes(500)), ["ema.pt"]),
    "a cut pickle": (lambda f: (f / "ema.pkl").write_bytes(pickle.dumps([1] * 99)[:-5]), ["ema.pkl"]),
    "another tool's model": (lambda f: (f / "model.bin").write_bytes(b"\6\0\0\0spec"), []),
    "a tag that was removed": (lambda f: (_keep_only(f, "model.safetensors"), (f / "latest").write_text("gone")), []),
    "no weights": (
        lambda f: (_keep_only(f, "optimizer.bin"), (f / "trainer_state.json").write_text("{}")),
        ["its weights"],
    ),
    "a name of its own": (lambda f: _keep_only(f, "ema.pt"), []),
    "a link to itself": (lambda f: (f / "checkpoint-9").symlink_to("checkpoint-9"), []),
    "the old format": (_old_torch_format, []),
    "the old format, cut": (lambda f: (_old_torch_format(f), _cut(f / "optimizer.bin")), ["optimizer.bin"]),
}


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize(("change", "damaged"), KEPT_FOLDERS.values(), ids=KEPT_FOLDERS)
def test_folders_as_people_keep_them(tmp_path, capsys, change, damaged, has_manifest):
    folder = shutil.copytree(FIXTURES.parent / "format-2/whole", tmp_path / "kept")
    if not has_manifest:
        (folder / "safe_modules_manifest.json").unlink()
    change(folder)
    code, (row,) = verify(folder, capsys)
    assert (code, row["damaged"]) == (bool(damaged), damaged)


def test_a_cut_shard_that_stock_wrote(tmp_path, capsys):
    stock(save, 2, "cpu", "dcp", tmp_path, 1)
    _cut(tmp_path / "__1_0.distcp")
    assert verify(tmp_path, capsys)[1][0]["damaged"] == ["__1_0.distcp"]


@pytest.mark.parametrize(("name", "state"), [("saving", "torn"), ("manifest", "damaged")])
@pytest.mark.parametrize("is_deep", [True, False])
def test_records_past_the_limits_are_refused(stored, capsys, name, state, is_deep):
    path = stored / "accelerate" / "6" / f"safe_modules_{name}.json"
    path.write_text("[" * 200_000)
    if not is_deep:
        os.truncate(path, 1 << 40)
    (row,) = verify(path.parent, capsys)[1]
    assert row["state"] == state and path.name in row["notes"][0]


def test_names_stay_plain_text(stored, capsys):
    (stored / "dcp").rename(stored / os.fsdecode(b"caf\xe9\x1b[2J"))
    assert cli.main(["verify", str(stored)]) == 0
    assert r"caf\udce9\x1b[2J" in capsys.readouterr().out
