"""The view of the file system that a checked command gets, as root and as an ordinary user."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from safe_modules._check import isolation
from safe_modules.testing import run_ranks

NOBODY, TEAM, PR_SET_DUMPABLE = 65534, 4242, 4
FILES = {"job/last.pt": "weights", "job/step-1/shard": "old", "job/log": "one\n", "else,where:/best.pt": "best"}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(params=[False, True], ids=["as it is", "without privileges"])
def inside(request):
    """Runs a function in a new view. pytest's own folders are closed to other users."""
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        for file, text in FILES.items():
            (home / "mine" / file).parent.mkdir(parents=True, exist_ok=True)
            (home / "mine" / file).write_text(text)
        (home / "real").mkdir()
        drops_root = request.param and os.geteuid() == 0
        if drops_root:
            subprocess.run(["chown", "-R", f"{NOBODY}:{NOBODY}", home], check=True)

        def enter_and_call(function, layers):
            if drops_root:
                os.setgroups([TEAM])
                os.setgid(NOBODY)
                os.setuid(NOBODY)
                isolation.libc.prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)  # As after `exec`.
            os.chdir(home / "mine" / "job")
            # A rank has a thread beside its main one, and a new user namespace takes a process with only one.
            if child := os.fork():
                return os.waitpid(child, 0)[1]
            try:
                scratch = Path(tempfile.mkdtemp(dir=home))
                isolation.enter(home / layers, scratch, {home / "cache": home / "shared"}, home / "real", [], {})
                (home / "real" / "result").write_text(repr(function()))
            except BaseException as error:
                (home / "real" / "result").write_text(repr(error))
            os._exit(0)

        def run(function, layers):
            run_ranks(enter_and_call, 1, function, layers, backend=None)
            return (home / "real" / "result").read_text()

        run.home = home
        yield run


def _rotate_checkpoints():
    shutil.rmtree("step-1")
    Path("step-2.partial").mkdir()
    Path("step-2.partial/shard").write_text("new")
    os.rename("step-2.partial", "step-2")
    Path("last.pt").write_text("other weights")
    Path("../else,where:/best.pt").unlink()
    with open("log", "a") as log:
        log.write("two\n")
    Path("/dev/shm/safe-modules-test").write_text("")
    return _look()


def _look():
    return sorted(contents(Path.cwd().parent).items())


def test_the_command_sees_its_writes_and_the_user_does_not(inside):
    written = repr([("job/last.pt", "other weights"), ("job/log", "one\ntwo\n"), ("job/step-2/shard", "new")])
    assert inside(_rotate_checkpoints, "first") == written
    assert contents(inside.home / "mine") == FILES and not Path("/dev/shm/safe-modules-test").exists()
    assert inside(_look, "second") == repr(sorted(FILES.items()))
    subprocess.run(["cp", "--archive", inside.home / "first", inside.home / "snapshot"], check=True)
    assert inside(_look, "snapshot") == written


def test_runs_share_a_cache_that_is_not_the_users(inside):
    download = inside.home / "cache" / "model"
    inside(lambda: download.write_text("downloaded"), "first")
    assert inside(download.read_text, "second") == "'downloaded'" and not download.parent.exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to give files to others")
@pytest.mark.parametrize("owner", [NOBODY, NOBODY - 1], ids=["the team's group", "a colleague"])
def test_a_folder_of_the_team_can_be_written(inside, owner):
    for path in (inside.home / "mine" / "job", *(inside.home / "mine" / "job").rglob("*")):
        os.chown(path, owner, TEAM)
        path.chmod(0o2775 if path.is_dir() else 0o664)
    written = repr([("job/last.pt", "other weights"), ("job/log", "one\ntwo\n"), ("job/step-2/shard", "new")])
    assert inside(_rotate_checkpoints, "first") == written and contents(inside.home / "mine") == FILES


@pytest.mark.parametrize(("name", "expected"), [("service", "None"), ("docker.sock", "ConnectionRefusedError")])
def test_local_sockets_are_reachable_but_a_container_engines(inside, name, expected):
    with socket.socket(socket.AF_UNIX) as service:
        service.bind(path := str(inside.home / name))
        os.chmod(path, 0o777)
        service.listen()
        assert inside(lambda: socket.socket(socket.AF_UNIX).connect(path), "first").startswith(expected)
