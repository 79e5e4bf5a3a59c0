"""A bare `torch.save`: where it replaces its file, and that nothing else can tell it from stock's."""

import functools
import os
import resource
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
import torch

from safe_modules.fixes._repro import Warnings
from safe_modules.fixes.saves.repro import Fatal
from safe_modules.testing import RankFailure
from scenarios import patched, stock
from scenarios.saves.accidents import MOUNTS

OLD, NEW = torch.zeros(3), torch.arange(5000.0)


def _named(name, **options):
    def target():
        torch.save(OLD, name, **options)
        torch.save(obj=NEW, f=Path(name), **options)

    return target


def _prepared(prepare):
    def target():
        torch.save(OLD, "a.pt")
        torch.save(NEW, prepare() or "a.pt")

    return target


def _through_a_link():
    os.mkdir("é")
    os.symlink("é/blob", "far.pt")
    torch.save(OLD, "far.pt")
    os.symlink("a.pt", "near.pt")
    return "near.pt"


def _held_open():
    with tempfile.NamedTemporaryFile(dir=".") as file:
        for value in (OLD, NEW):
            torch.save(value, file.name)
            file.seek(0)
            assert torch.equal(torch.load(file), value)


def _pipe():
    os.mkfifo("pipe")
    reader = threading.Thread(target=lambda: Path("copy").write_bytes(Path("pipe").read_bytes()))
    reader.start()
    torch.save(NEW, "pipe")
    reader.join()


def _from_many_threads():
    threads = [threading.Thread(target=torch.save, args=(NEW, f"{n}.pt")) for n in range(8)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))


TARGETS = {
    **{name: _named(name) for name in ("a.pt", "plain", "a.pth.tar", "é.pt", "a.é", ".a.pt", ".hidden", "no/a.pt")},
    "longest name": _named("n" * 253 + ".p"),
    "old format": _named("a.pt", _use_new_zipfile_serialization=False),
    "mode": _prepared(lambda: os.chmod("a.pt", 0o604)),
    "hard link": _prepared(lambda: os.link("a.pt", "b.pt")),
    "symbolic link": _prepared(_through_a_link),
    "another owner": _prepared(lambda: os.chown("a.pt", 1234, 1234)),
    "attribute": _prepared(lambda: os.setxattr("a.pt", "user.note", b"mine")),
    "folder": _prepared(lambda: os.mkdir("b") or "b"),
    "null device": functools.partial(torch.save, NEW, os.devnull),
    "held open": _held_open,
    "pipe": _pipe,
    "threads": _from_many_threads,
}


def _describe(path):
    status = path.lstat()
    content = (path.read_bytes(), os.listxattr(path)) if path.is_file() else None
    return status.st_mode, status.st_uid, status.st_gid, status.st_nlink, content


def _outcomes(device, root):
    outcomes = {}
    for number, (name, target) in enumerate(TARGETS.items()):
        (folder := Path(tempfile.mkdtemp(dir=root), str(number))).mkdir()
        os.chdir(folder)
        try:
            error = target()
        except (OSError, RuntimeError) as raised:
            error = repr(raised)
        outcomes[name] = error, {str(path): _describe(path) for path in Path().rglob("*")}
    return outcomes


def test_files_and_errors_are_stocks(tmp_path):
    (ours,), (theirs,) = (launch(_outcomes, 1, "cpu", tmp_path) for launch in (patched, stock))
    assert [name for name in TARGETS if ours[name] != theirs[name]] == []


def _fill_the_disk(device, path, is_zipped):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, resource.RLIM_INFINITY))
    with pytest.raises((OSError, RuntimeError), match=r"(?s)old .*a.pt is intact.*DISABLE=torch.torn-file"):
        torch.save(NEW, path, _use_new_zipfile_serialization=is_zipped)


@pytest.mark.parametrize("is_zipped", [True, False])
def test_a_full_disk_says_that_the_old_file_is_intact(tmp_path, is_zipped):
    torch.save(OLD, tmp_path / "a.pt")
    patched(_fill_the_disk, 1, "cpu", tmp_path / "a.pt", is_zipped)
    assert os.listdir(tmp_path) == ["a.pt"] and torch.equal(torch.load(tmp_path / "a.pt"), OLD)


def _save(device, value, path):
    torch.save(value(), path)


def test_under_a_scripts_own_temporary_name_a_kill_leaves_what_it_does_unpatched(tmp_path):
    with pytest.raises(RankFailure, match="exit code -9"):
        patched(_save, 1, "cpu", Fatal, tmp_path / "a.pt.tmp")
    assert os.listdir(tmp_path) == ["a.pt.tmp"]


def test_what_a_kill_leaves_is_hidden_and_goes_at_the_next_save(tmp_path):
    for _ in range(2):
        with pytest.raises(RankFailure, match="exit code -9"):
            patched(_save, 1, "cpu", Fatal, tmp_path / "a.pt")
        assert [path.name[0] for path in tmp_path.iterdir()] == ["."] and not list(tmp_path.rglob("*.pt"))
    patched(_save, 1, "cpu", int, tmp_path / "b.pt")
    assert os.listdir(tmp_path) == ["b.pt"]


def _with_no_rename(device, folder):
    MOUNTS["no rename"]()
    warnings = Warnings()
    for value in (OLD, NEW):
        torch.save(value, folder / "a.pt")
    return warnings.text


def test_a_disk_with_no_rename_gets_one_line(tmp_path):
    (log,) = patched(_with_no_rename, 1, "cpu", tmp_path)
    assert log.count("cannot rename") == 1
    assert os.listdir(tmp_path) == ["a.pt"] and torch.equal(torch.load(tmp_path / "a.pt"), NEW)


def _overwrite_on_a_bucket(device, path):
    torch.save(OLD, path)
    os.utime(path, (0, 0))
    MOUNTS["flat bucket"]()
    torch.save(NEW, path)
    return path.stat().st_mtime


def test_a_file_gets_a_new_time_where_its_mode_cannot_be_set(tmp_path):
    """With the old time, a mirror would pass over it, and a torn folder would look untouched."""
    assert patched(_overwrite_on_a_bucket, 1, "cpu", tmp_path / "a.pt")[0] > 0


def _folder_gets_a_new_time(device, root):
    folder = Path(tempfile.mkdtemp(dir=root))
    has_changed = []
    for name in ("a.pt", "a.pt", "b.pt"):
        os.utime(folder, (0, 0))
        torch.save(NEW, folder / name)
        has_changed.append(folder.stat().st_mtime > 0)
    return has_changed


def test_only_a_new_file_makes_its_folder_the_latest(tmp_path):
    """Scripts resume from `max(folders, key=os.path.getmtime)`, and go back to strip an earlier one's optimizer."""
    ours, theirs = (launch(_folder_gets_a_new_time, 1, "cpu", tmp_path) for launch in (patched, stock))
    assert ours == theirs == [[True, False, True]]


def _time_after_a_neighbour_arrives(device, folder, operation):
    """It arrives just before that operation of an overwrite, as another rank's file might."""
    torch.save(OLD, folder / "a.pt")
    os.utime(folder, (0, 0))

    def arrive(event, arguments):
        if event == operation and (event != "os.utime" or arguments[0] == str(folder)):
            (folder / "b.json").write_text("{}")

    sys.addaudithook(arrive)
    torch.save(NEW, folder / "a.pt")
    return sorted(os.listdir(folder)), folder.stat().st_mtime > 0


@pytest.mark.parametrize("operation", ["os.mkdir", "os.rename", "os.rmdir", "os.utime"])
def test_a_neighbours_new_file_keeps_its_folder_the_latest(tmp_path, operation):
    assert patched(_time_after_a_neighbour_arrives, 1, "cpu", tmp_path, operation) == [(["a.pt", "b.json"], True)]


def _alarm_in_the_first_look(device, path):
    def time_is_up(*_):
        raise TimeoutError

    def lstat(*arguments):
        os.lstat = real
        signal.raise_signal(signal.SIGALRM)
        return real(*arguments)

    torch.save(OLD, path)
    signal.signal(signal.SIGALRM, time_is_up)
    real, os.lstat = os.lstat, lstat
    with pytest.raises(TimeoutError):
        torch.save(NEW, path)


def test_a_handlers_error_is_not_taken_for_a_missing_link(tmp_path):
    patched(_alarm_in_the_first_look, 1, "cpu", tmp_path / "a.pt")
    assert torch.equal(torch.load(tmp_path / "a.pt"), OLD)


def _folder_is_touched_by_a_write_in_place(device, root):
    folder = Path(tempfile.mkdtemp(dir=root))
    torch.save(OLD, folder / "a.pt")
    os.link(folder / "a.pt", folder / "b.pt")
    before = folder.stat().st_ctime_ns
    time.sleep(0.05)  # File times are coarse.
    torch.save(NEW, folder / "a.pt")
    return folder.stat().st_ctime_ns != before


def test_a_write_in_place_leaves_its_folder_alone(tmp_path):
    ours, theirs = (launch(_folder_is_touched_by_a_write_in_place, 1, "cpu", tmp_path) for launch in (patched, stock))
    assert ours == theirs == [False]
