"""`safe-modules verify`, and the stored formats: tests/fixtures/format-1 must open in every release."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pytest

from safe_modules import cli
from safe_modules.repro.accelerate.data_order import batches
from safe_modules.repro.transformers import length_grouped_epochs
from scenarios import patched, stock
from scenarios.saving import verify
from scenarios.saving_jobs import load

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"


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
    assert (code, [(row["state"], row["checksums"], row["notes"]) for row in rows]) == (0, [("whole", True, [])] * 2)
    assert patched(load, 2, "cpu", "dcp", stored / "dcp") == [({1}, "")] * 2
    unbroken = stock(batches, 2, "cpu", None)
    assert patched(batches, 2, "cpu", stored / "accelerate", 6) == [seen[6:] for seen in unbroken]


def test_format_1_of_the_length_grouping_resumes(tmp_path):
    unbroken = patched(length_grouped_epochs.batches, 2, "cpu", tmp_path)
    shutil.copy(FIXTURES / "length_grouping.pt", tmp_path / "checkpoint-18")
    (tmp_path / "checkpoint-18" / "safe_modules_manifest.json").unlink()
    assert patched(length_grouped_epochs.batches, 2, "cpu", tmp_path, 18) == [seen[18:] for seen in unbroken]


def test_the_table_names_the_damaged_file(stored, capsys):
    shard = next(stored.glob("dcp/__1*"))
    shard.write_bytes(shard.read_bytes()[:-1])
    assert cli.main(["verify", str(stored)]) == 1
    assert f"{shard.name} has" in capsys.readouterr().out


def test_a_manifest_from_a_later_release_is_no_damage(stored, capsys):
    from safe_modules._saves.manifest import NAME, _own_checksum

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
