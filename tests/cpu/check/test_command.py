"""`safe-modules check` as a user runs it."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from check.forked import check
from safe_modules._check.job import Job
from safe_modules._check.judges import NAMES, not_checked, verified, wrong
from safe_modules._check.judges.patching import Patching
from safe_modules._check.records import Orders
from safe_modules._check.trace import give_orders
from safe_modules._check.verdicts import Report
from safe_modules.cli.check_command import as_text
from safe_modules.cli.gate import Gate
from safe_modules.testing import run_ranks
from safe_modules.testing._ranks import _free_port

CHECK = [sys.executable, "-m", "safe_modules", "check"]
KIT = Path(__file__).parents[2] / "check" / "programs" / "kit.py"


@pytest.fixture
def job(tmp_path, monkeypatch):
    """A folder to work in. The check's temporary files go to another, which must be empty afterwards."""
    (folder := tmp_path / "job").mkdir()
    shutil.copy(KIT, folder)
    (folder / "last.pt").write_text("precious")
    monkeypatch.chdir(folder)
    with tempfile.TemporaryDirectory() as temporary:
        monkeypatch.setenv("TMPDIR", temporary)
        yield folder
        assert not os.listdir(temporary)


def run(*arguments, before=()):
    return subprocess.run([*before, *CHECK, *arguments], capture_output=True, text=True, timeout=300)


def write(folder, program):
    (script := folder / "train.py").write_text("import itertools, kit, os, torch\n" + textwrap.dedent(program))
    return script


@pytest.mark.slow
def test_a_real_launcher_from_end_to_end(job):
    write(
        job,
        """
        torch.distributed.init_process_group("gloo")
        assert os.environ["WANDB_MODE"] == "disabled"
        open("last.pt", "w").close()
        print("its own output")
        model = torch.nn.parallel.DistributedDataParallel(kit.classifier(0.1))  # Nothing is seeded.
        kit.train(model, data=itertools.cycle(kit.examples()[start : start + 4] for start in range(9)))
        """,
    )
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    done = run("--json", "--steps=2", "--", sys.executable, *torchrun, f"--master-port={_free_port()}", "train.py")
    report = json.loads(done.stdout)
    verdicts = {row["name"]: (row["verdict"], row["patched"]) for row in report["checks"]}
    expected = dict.fromkeys(NAMES, "verified") | {"data": "wrong", "resume": "not checked"}
    assert verdicts == {name: (verdict, verdict) for name, verdict in expected.items()}, report
    assert (done.returncode, report["steps"], report["patching"]["changes_run"]) == (1, 2, False)
    assert "as it is: starting" in done.stderr and "its own output" not in done.stderr
    assert sorted(os.listdir(job)) == ["kit.py", "last.pt", "train.py"] and (job / "last.pt").read_text() == "precious"


def test_a_crash_shows_the_commands_own_error(job):
    done = run("--json", "--", "sh", "-c", r"rm last.pt; printf 'no \033[2Jdata'; exit 3")
    assert done.returncode == 2 and r"no \x1b[2Jdata" in done.stderr and "exited with 3" in done.stderr
    assert {row["verdict"] for row in json.loads(done.stdout)["checks"]} == {"not checked"}
    assert (job / "last.pt").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give a command"),
        (["--", "no-such-program"], "cannot run 'no-such-program'"),
        (["--steps", "0", "--", "true"], "--steps must be"),
        (["--resume-command", "true 'x", "--", "true"], "no closing quotation"),
        (["--", "srun", "python", "train.py"], "Put the check inside it"),
        (["--", "true", "--nnodes", "2"], "one machine"),
        (["--", "true", "--nnodes=1"], "no Python process was seen to train"),
        (["--", "true", "gnn.py", "--num_nodes", "500"], "no Python process was seen to train"),
        (["--only", "grads", "--", "true"], "there is no 'grads'"),
        (["--only", "data", "--require", "resume", "--", "true"], "contradicts --only"),
        (["--ignore", "data", "--require", "data", "--", "true"], "contradicts --ignore"),
        (["--replay", "--", "true"], "only with --judge"),
        (["--record", "trace", "--only", "data", "--", "true"], "--only does not go with --record"),
        (["--record", ".", "--", "true"], "Give a new folder"),
        (["--judge", ".", "--", "true"], "a command does not go with --judge"),
        (["--judge", "."], "holds no recording"),
        (["--timeout", "0.3", "--", "sleep", "100"], "no progress for 0.3 seconds"),
    ],
)
def test_what_cannot_be_checked_exits_with_2(job, arguments, message):
    done = run(*arguments)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr and not done.stdout


@pytest.mark.parametrize(("line", "options"), [("ssh", []), ("./bin/ssh", []), ("ssh", ["--in-place"])])
def test_a_launch_script_cannot_call_a_remote_launcher(job, monkeypatch, line, options):
    (job / "bin").mkdir()
    (job / "bin" / "ssh").write_text("#!/bin/sh\necho the launcher ran\nexit 3\n")  # It connects to nothing.
    (job / "bin" / "ssh").chmod(0o755)
    (job / "launch.sh").write_text(f"{line} node1 python train.py")
    monkeypatch.setenv("PATH", f"{job / 'bin'}:{os.environ['PATH']}")
    done = run(*options, "--", "sh", "launch.sh")
    assert done.returncode == 2 and "kept from running ssh" in done.stderr and "the launcher ran" not in done.stderr


def test_a_process_that_gets_outside_the_overlay_exits(job):
    """As one would that a launcher which we do not know has started with the command's environment."""
    with Job(is_in_place=False) as checked:
        give_orders(folder := checked.new_folder("run"), Orders(1, 0, None, False, False))
        environment = checked.environment(folder, is_patched=False)
        command = [sys.executable, "-c", "open('last.pt', 'w')"]
        with checked.start(command, environment, folder, checked.new_folder("layers")) as inside:
            assert inside.wait() == 0
        outside = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "out of the check's reach" in outside.stderr and (job / "last.pt").read_text() == "precious"


def test_without_namespaces_it_refuses_unless_in_place(job):
    """The limit is that of a user namespace that the test makes for itself."""
    forbidding = ["unshare", "-Ur", "sh", "-c", 'echo 0 > /proc/sys/user/max_mnt_namespaces && exec "$@"', "sh"]
    done = run("--", "rm", "last.pt", before=forbidding)
    assert done.returncode == 2 and "allows no mount" in done.stderr and (job / "last.pt").exists()
    assert done.stderr.rstrip().endswith(": safe-modules check --in-place -- rm last.pt")
    run("--in-place", "--", "rm", "last.pt", before=forbidding)
    assert not (job / "last.pt").exists()


def _processes_with(word):
    return [each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", word]]


@pytest.mark.parametrize("mode", [[], ["--in-place"]], ids=["isolated", "in place"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda each: each.name)
@pytest.mark.slow
def test_an_interrupt_leaves_no_process_or_file(job, mode, number):
    seconds = f"600.{os.getpid()}"
    stubborn = f"trap '' INT TERM HUP; mktemp; (setsid sleep {seconds} &); sleep {seconds}"
    process = subprocess.Popen([*CHECK, *mode, "--", "sh", "-c", stubborn], stderr=subprocess.DEVNULL)
    while len(_processes_with(seconds)) < 2:
        assert process.poll() is None
        time.sleep(0.05)
    process.send_signal(number)
    process.send_signal(number)
    assert process.wait(60) == 128 + number and not _processes_with(seconds)


TRAINING = """
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(kit.classifier(0.3))
"""


def test_a_job_that_only_trains_patched_says_so(job):
    program = """
        torch.distributed.init_process_group("gloo")
        model = kit.classifier()
        model.idle = torch.nn.Parameter(torch.ones(1))
        kit.train(torch.nn.parallel.DistributedDataParallel(model))
        """
    report = check(write(job, program))
    assert "crashed" in report.error and "Expected to have finished reduction" in report.output
    assert "_check" not in report.output
    assert report.patching.changes_run and report.patching.fired == ("torch.ddp-unused-parameters",)


def test_a_fix_may_fire_before_the_job_has_a_group(job):
    early = "from safe_modules._runtime import events; events.Reporter('torch.gloo-strided').repaired('early')"
    report = check(write(job, early + TRAINING + "kit.train(model)"), only=["hang", "patching"])
    assert report.as_it_is["hang"].verdict == "verified" and "torch.gloo-strided" in report.patching.fired


def test_a_model_too_large_to_replay_gets_the_other_checks(job):
    report = check(write(job, TRAINING + "kit.train(model)"), memory=1000)
    assert report.as_it_is["gradients"].verdict == "not checked" and "memory" in report.as_it_is["gradients"].detail
    assert {report.as_it_is[name].verdict for name in ("replicas", "data", "optimizer", "hang")} == {"verified"}


def test_a_job_that_never_repeats_itself_is_not_blamed_on_the_fixes(job):
    report = check(write(job, TRAINING + "torch.seed()\nkit.train(model)"))
    assert report.patching.changes_run is None and "so do two unpatched ones" in report.patching.detail


def _alone(program):
    sys.path.insert(0, os.getcwd())
    exec(program, {})


def test_observing_changes_no_bit(job):
    program = """
kit.train(model, data=kit.batches(1), loss_of=lambda out, y: out.mul_(2).sum() + out.var())
state = [*model.parameters(), torch.get_rng_state()]
with open(f"bits-{kit.rank()}", "a") as file:
    print([each.tolist() for each in state], file=file)
"""
    script = write(job, TRAINING + program)
    run_ranks(_alone, 2, script.read_text(), backend=None)
    assert check(script, is_in_place=True).as_it_is["gradients"].verdict == "verified"
    for rank in (0, 1):
        alone, *observed = (job / f"bits-{rank}").read_text().splitlines()
        assert observed == [alone, alone]


@pytest.mark.parametrize("columns", [60, 80])
def test_a_report_with_a_finding_fits_one_screen(monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    fine = dict.fromkeys(NAMES, verified("272 parameters on 2 ranks, bit for bit before each of 6 steps"))
    found = fine | {"data": wrong("name\x1b[2J " * 8, "Why. " * 12, "Cure."), "resume": not_checked("no save")}
    lines = as_text(Report(found, fine, Patching(True, "the gradient", ("torch.a-fix",)), 2, 6), Gate()).splitlines()
    assert len(lines) < 24 and max(map(len, lines)) <= columns and all(map(str.isprintable, lines))
    assert "patch_all()" in "".join(lines) and "torch.a-fix" in lines[-1]
