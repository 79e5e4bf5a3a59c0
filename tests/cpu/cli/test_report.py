"""The files of `run --report`, from real jobs, and what `explain` makes of them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from safe_modules import cli

FIXTURE = Path(__file__).parents[2] / "fixtures" / "report-1"
TORCHRUN = [Path(sys.executable).with_name("torchrun"), "--master-addr", "127.0.0.1", "--master-port", "0"]
JOB = """
import os, signal, torch, torch.distributed as dist

if __name__ == "__main__":
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    place = {"rank": int(os.environ["RANK"]), "world_size": 2}
    dist.init_process_group("gloo", f"file://{os.path.dirname(__file__)}/store-{attempt}", **place)
    for _ in torch.utils.data.DataLoader(range(5), num_workers=1, multiprocessing_context=["fork", "spawn"][attempt]):
        dist.all_reduce(torch.ones(2, 2)[:, 0])
    dist.barrier()
    if attempt == 0:
        os.kill(os.getpid(), signal.SIGKILL)
"""


def explained(folder, capsys):
    code = cli.main(["explain", str(folder), "--json"])
    return code, json.loads(capsys.readouterr().out)


@pytest.mark.slow
def test_a_job_that_is_killed_and_restarted(tmp_path, capsys):
    (tmp_path / "job.py").write_text(JOB)
    launch = [*TORCHRUN, "--nproc-per-node", "2", "--max-restarts", "1", tmp_path / "job.py"]
    command = [sys.executable, "-m", "safe_modules", "run", "--report", "new/reports", "--", *launch]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    folder = tmp_path / "new" / "reports"
    assert done.returncode == 0 and done.stderr.partition("\n")[0].endswith(f"fixes on, report in {folder}"), (
        done.stderr
    )
    assert sorted(os.listdir(folder)) == [f"rank{rank}-{attempt}.json" for rank in (0, 1) for attempt in (1, 2)]

    code, summary = explained(folder, capsys)
    killed, finished = summary["attempts"]
    assert (code, killed["unfinished_ranks"], finished["unfinished_ranks"]) == (0, [0, 1], [])
    for attempt in (killed, finished):
        (fired,) = attempt["fired"]
        assert (fired["id"], fired["ranks"], fired["where"]) == ("torch.gloo-strided", [0, 1], "job.py:9")
        assert attempt["changed_results"] == ["torch.gloo-strided"] and attempt["versions"]["torch"]
    assert 2 <= killed["fired"][0]["count"] <= finished["fired"][0]["count"] == 10

    (tmp_path / "job.log").write_text(done.stderr)
    code, (row,) = explained(tmp_path / "job.log", capsys)
    assert (code, row["id"], row["ranks"], row["ours"]) == (0, "torch.gloo-strided", [0, 1], True)


def test_the_file_is_not_written_at_each_step_and_yet_catches_up(python, tmp_path):
    python(
        """
        import json, os, sys, time, safe_modules
        from safe_modules._runtime.events import Reporter
        safe_modules.patch_all()
        os.chdir("/")
        writes, file = [], os.path.join(os.environ["SAFE_MODULES_REPORT"], "process-1.json")
        sys.addaudithook(lambda event, arguments: event == "os.rename" and writes.append(arguments))
        for _ in range(10_000):
            Reporter("torch.gloo-strided").repaired("once more")
        assert len(writes) < 20
        deadline = time.monotonic() + 60
        while json.load(open(file))["fired"][0]["count"] != 10_000:
            assert time.monotonic() < deadline
            time.sleep(0.1)
        """,
        SAFE_MODULES_REPORT="reports",
    )


def test_ranks_that_the_script_spawns(python, tmp_path, capsys):
    python(
        """
        import safe_modules.patch_all, torch
        from safe_modules.testing import run_ranks
        run_ranks(lambda: torch.optim.SGD([torch.ones(1)]) and None, 2)
        """,
        SAFE_MODULES_REPORT="reports",
    )
    (attempt,) = explained(tmp_path / "reports", capsys)[1]["attempts"]
    assert (attempt["ranks"], attempt["fired"], attempt["differences"]) == ([0, 1], [], [])


def test_forks_that_end_well_under_slurm_after_an_errand_and_a_cleared_folder(python, tmp_path, capsys):
    slurm = {"SAFE_MODULES_REPORT": "out/reports", "SLURM_PROCID": "0", "SLURM_NTASKS": "4"}
    program = """
        import os, shutil, safe_modules.patch_all, torch
        shutil.rmtree("out")

        def train(rank):
            os.environ.update(RANK=str(rank), WORLD_SIZE="2")
            torch.optim.SGD([torch.ones(1)])

        torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
    """
    assert "cannot write" not in python(program, **slurm).stderr
    python("import safe_modules.patch_all", **slurm)
    (attempt,) = explained(tmp_path / "out" / "reports", capsys)[1]["attempts"]
    assert (attempt["ranks"], attempt["missing_ranks"], attempt["unfinished_ranks"]) == ([0, 1], [], [])


def test_a_second_copy_of_the_package_and_a_subprocess_that_trains(python, tmp_path):
    python(
        """
        import subprocess, sys, safe_modules.patch_all
        for name in [name for name in sys.modules if name.startswith("safe_modules")]:
            del sys.modules[name]
        import safe_modules.patch_all
        for work in ("", "import torch; torch.optim.SGD([torch.ones(1)])"):
            subprocess.run([sys.executable, "-c", f"import safe_modules.patch_all; {work}"], check=True)
        """,
        SAFE_MODULES_REPORT="reports",
    )
    driver, trainer = (json.loads(path.read_text()) for path in sorted((tmp_path / "reports").iterdir()))
    assert set(driver["states"].values()) == {"pending"} and trainer["works"]


def test_a_folder_that_cannot_be_written_gives_one_warning(python, tmp_path):
    (tmp_path / "file").touch()
    done = python("import safe_modules.patch_all, torch; print('done')", SAFE_MODULES_REPORT="file/reports")
    assert done.stdout == "done\n" and done.stderr.count("cannot write the report") == 1


def test_format_1(capsys):
    code, summary = explained(FIXTURE, capsys)
    (attempt,) = summary["attempts"]
    assert code == 1 and attempt["changed_results"] == ["torch.gloo-strided"]
    assert attempt["differences"] == [{"name": "transformers.loss-scale", "ranks": {"on": [0], "disabled": [1]}}]
    cli.main(["explain", str(FIXTURE)])
    assert "transformers.loss-scale: on in rank 0; disabled in rank 1" in capsys.readouterr().out


def test_many_ranks_of_which_some_differ_or_are_missing(tmp_path, capsys):
    record = json.loads((FIXTURE / "rank0-1.json").read_text()) | {"world_size": 512}
    for rank in range(500):
        versions = record["versions"] | ({"torch": "2.9.0\x1b[2J"} if 8 <= rank < 16 else {})
        (tmp_path / f"rank{rank}-1.json").write_text(json.dumps(record | {"rank": rank, "versions": versions}))
    assert cli.main(["explain", str(tmp_path)]) == 1
    text = capsys.readouterr().out
    assert r"ranks 0-7, 16-499; 2.9.0\x1b[2J in ranks 8-15" in text and "another disk: ranks 500-511" in text
    assert text.count("\n") < 25


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("", "Expecting value"),
        ("[" * 100_000, "recursion"),
        ('{"format": 99}', "needs a newer safe_modules"),
        ('{"format": 1, "rank": "a"}', "not a whole report"),
        (" " * (2 << 20), "over 1 MiB"),
    ],
    ids=range(5),
)
def test_a_file_that_is_no_report_is_named(tmp_path, capsys, content, reason):
    (tmp_path / "rank1-1.json").write_text(content)
    assert cli.main(["explain", str(tmp_path)]) == 2 and reason in capsys.readouterr().err
    shutil.copy(FIXTURE / "rank0-1.json", tmp_path)
    assert reason in explained(tmp_path, capsys)[1]["unreadable"]["rank1-1.json"]
