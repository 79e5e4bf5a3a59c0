import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from safe_modules.cli.doctor_command import conclude
from safe_modules.fixes import CATALOGUE
from safe_modules.repro import Report
from sweep import runs

CLI = [sys.executable, "-m", "safe_modules"]
BIN = Path(sys.executable).parent
COUNT_PATCHED = "import safe_modules; print(sum(e.state != 'disabled' for e in safe_modules.status()))"


def cli(*arguments, **environment):
    return subprocess.run(
        [*CLI, *map(str, arguments)], env={**os.environ, **environment}, capture_output=True, text=True
    )


def test_list_gives_clean_json_with_every_fix_resolved():
    done = cli("list", "--json", SAFE_MODULES_DISABLE="accelerate.output-cast")
    assert done.returncode == 0, done.stderr
    states = {row["id"]: row["state"] for row in json.loads(done.stdout)}
    assert list(states) == [fix.id for fix in CATALOGUE]
    assert states.pop("accelerate.output-cast") == "disabled"
    assert set(states.values()) <= {"active", "not needed"}
    if run := runs.on_the_installed_releases():
        assert {fix_id for fix_id, state in states.items() if state == "not needed"} == run.spared()


def test_list_filters_and_leaves_no_report(tmp_path):
    settings = {"SAFE_MODULES_DISABLE": "torch.torn-file peft", "SAFE_MODULES_REPORT": str(tmp_path)}
    done = cli("list", "--json", "--library", "Torch", "--state", "disabled,Incompatible", **settings)
    assert [row["id"] for row in json.loads(done.stdout)] == ["torch.torn-file"] and not os.listdir(tmp_path)
    assert cli("list", "--state", "on").returncode == cli("list", "--library", "jax").returncode == 2


def test_doctor():
    done = cli("doctor", "TORCH.DDP-unused-parameters", "--json")
    (row,) = json.loads(done.stdout)
    assert row["result"] == "fault present, fixed", row
    assert row["stock"] and row["patched"]
    assert done.returncode == 0


@pytest.mark.parametrize(
    ("stock", "patched", "result"),
    [
        ("fault", "fault", "FIX FAILS"),
        ("fault", "error", "FIX FAILS"),
        ("right", "fault", "FIX FAILS"),
        ("right", "error", "FIX FAILS"),
        ("error", "error", "skipped: the repro does not run here (why)"),
        ("unsound", "fault", "skipped: the fix cannot be judged here, since why"),
    ],
)
def test_doctors_conclusions(stock, patched, result):
    assert conclude(Report(stock, "why"), Report(patched, "")) == result


def test_doctor_does_not_blame_a_fix_where_a_healthy_job_is_wrong_unpatched(tmp_path):
    """As with a back end that has a fault which we do not know."""
    (tmp_path / "sitecustomize.py").write_text(
        "from torch.distributed.fsdp._fully_shard import _fsdp_collectives as fsdp\n"
        "fsdp._div_if_needed = lambda tensor, *_: tensor.mul_(2)\n"
    )
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    done = cli("doctor", "torch.fsdp2-branches", "--json", PYTHONPATH=path)
    assert "unpatched FSDP2 cannot train a healthy job on CPU ranks" in json.loads(done.stdout)[0]["result"]
    assert done.returncode == 0


def _a_repro_that_kills_the_server(folder):
    (folder / "sitecustomize.py").write_text(
        "import os, safe_modules.repro as r\nserver = os.getpid()\nr.run_here = lambda *_: os.kill(server, 9)\n"
    )
    return os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])


def test_doctor_ends_if_its_server_is_killed(tmp_path):
    done = cli("doctor", "torch.torn-file", "--json", PYTHONPATH=_a_repro_that_kills_the_server(tmp_path))
    assert "exit code -9" in json.loads(done.stdout)[0]["result"]


def test_doctor_skips_what_is_turned_off():
    done = cli("doctor", SAFE_MODULES_DISABLE="all")
    assert (done.returncode, done.stdout.count("skipped: turned off")) == (0, len(CATALOGUE))


@pytest.mark.parametrize("arguments", [["list"], ["doctor"], ["run", "--", "true"]])
def test_a_misspelled_name_is_a_usage_error(arguments):
    done = cli(*arguments, SAFE_MODULES_DISABLE="[deepsped]")
    assert done.returncode == 2
    assert done.stderr.endswith("'[deepsped]' in SAFE_MODULES_DISABLE; did you mean 'deepspeed'?\n")


def test_run_passes_arguments_and_exit_codes_through():
    done = cli("run", "--", "sh", "-c", 'printf %s "$@"; exit 7', "sh", "$(echo a) *", "--", "--json")
    assert (done.returncode, done.stdout) == (7, "$(echo a) *----json")
    assert cli("run", "--", "no-such-program").returncode == 127
    assert cli("run", "--").returncode == 2


@pytest.mark.parametrize("before", ["exec 2>/dev/full", "exec 2>&-", "mkdir gone; cd gone; rmdir ../gone"])
def test_run_starts_the_command_whatever_its_surroundings(tmp_path, before):
    command = [
        "sh",
        "-c",
        f'{before}; exec "$@"',
        "sh",
        BIN / "safe-modules",
        "run",
        "--report",
        "r",
        "--",
        "echo",
        "up",
    ]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).stdout == b"up\n"


def test_run_passes_signals_through():
    with subprocess.Popen([*CLI, "run", "--", "sh", "-c", "echo up; exec sleep 60"], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(30) == -signal.SIGTERM
    assert cli("run", "--", "sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


def test_run_chains_to_the_sitecustomize_it_shadows_even_when_nested(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'theirs'")
    program = f"import sitecustomize; print(sitecustomize.MARK); {COUNT_PATCHED}"
    done = cli("run", "--", *CLI, "run", "--", sys.executable, "-c", program, PYTHONPATH=str(tmp_path))
    assert done.stdout.split() == ["theirs", str(len(CATALOGUE))], done.stderr


def test_run_carries_the_selection_where_only_python_variables_are_forwarded():
    command = ["env", "-u", "SAFE_MODULES_DISABLE", sys.executable, "-c", COUNT_PATCHED]
    assert cli("run", "--", *command, SAFE_MODULES_DISABLE="accelerate.output-cast").stdout == f"{len(CATALOGUE) - 1}\n"


def test_runs_options_cap_the_script_and_only_narrow_the_environment():
    script = (
        f"import os, safe_modules; safe_modules.patch_all(); {COUNT_PATCHED}; print(os.getenv('SAFE_MODULES_STRICT'))"
    )
    options = ["--only", "0.1.0", "--exclude", "peft.tp-lora", "--strict", "--", sys.executable, "-c", script]
    done = cli("run", *options)
    assert done.stdout.split() == ["52", "1"]
    assert re.fullmatch(rf"safe-modules \S+: 52 of {len(CATALOGUE)} fixes on, strict\n", done.stderr)
    assert cli("run", *options, SAFE_MODULES_ONLY="peft torch.torn-file").stdout.split() == ["2", "1"]
    for wrong in (["--only", "0.0.9"], ["--only", ""], ["--exclude", "pef"], ["--report", ""]):
        assert cli("run", *wrong, "--", "true").returncode == 2


def test_run_outlasts_a_script_that_overwrites_pythonpath():
    program = "import sys; print('safe_modules' in sys.modules)"
    assert cli("run", "--", "env", "PYTHONPATH=/nowhere", sys.executable, "-c", program).stdout == "True\n"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).stdout == b"False\n"


def test_run_patches_another_environments_python(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    assert cli("run", "--", tmp_path / "bin" / "python", "-c", COUNT_PATCHED).stdout == f"{len(CATALOGUE)}\n"


SCRIPT = """
import multiprocessing, os, pathlib, sys

def record(name):
    patched = "safe_modules" in sys.modules and all(e.state != "disabled" for e in sys.modules["safe_modules"].status())
    pathlib.Path(__file__).with_name(f"{name}-{os.environ.get('RANK', 0)}.seen").write_text(str(patched))

if __name__ == "__main__":
    record("main")
    for method in ("spawn", "forkserver"):
        child = multiprocessing.get_context(method).Process(target=record, args=(method,))
        child.start()
        child.join()
"""


@pytest.mark.parametrize(
    ("launcher", "ranks"),
    [
        ("torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port 0", 2),
        ("accelerate launch --cpu --num_processes 1", 1),
        ("deepspeed --num_gpus 2 --master_addr 127.0.0.1", 2),
    ],
    ids=["torchrun", "accelerate", "deepspeed"],
)
@pytest.mark.slow
def test_run_reaches_every_process_under_a_launcher(tmp_path, launcher, ranks):
    (tmp_path / "job.py").write_text(SCRIPT)
    done = cli("run", "--", *launcher.split(), tmp_path / "job.py", PATH=f"{BIN}{os.pathsep}{os.environ['PATH']}")
    assert done.returncode == 0, done.stderr
    assert [path.read_text() for path in tmp_path.glob("*.seen")] == ["True"] * 3 * ranks
