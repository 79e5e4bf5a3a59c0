"""Jobs of several nodes or tasks, which are recorded where they run and judged afterwards."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from safe_modules import cli
from safe_modules._check.judges import NAMES
from safe_modules.testing._ranks import _free_port
from scenarios.check.programs import PROGRAMS, RECORDS_GLOO

STORED = Path(__file__).parents[2] / "fixtures" / "trace-1"
RIGHT = dict.fromkeys(NAMES, "verified") | {"resume": "not checked"}
JOB = """
    import kit, torch
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    open("last.pt", "w").close()
    kit.train(torch.nn.parallel.DistributedDataParallel(kit.classifier()), data={data})
    torch.distributed.barrier()
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    shutil.copy(PROGRAMS / "kit.py", tmp_path)
    (tmp_path / "last.pt").write_text("precious")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def record(data, launcher, folders, *options):
    Path("train.py").write_text(textwrap.dedent(JOB).format(data=data))
    port, processes = str(_free_port()), []
    for number, name in enumerate(folders):
        variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "A_TOKEN": "a-secret-of-the-team"}
        if launcher == "torchrun":
            nodes = ["--nnodes=2", f"--node-rank={number}", "--master-addr=127.0.0.1", f"--master-port={port}"]
            command = ["-m", "torch.distributed.run", *nodes, "train.py"]
        else:
            command = ["train.py"]
            variables |= {"RANK": str(number), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        check = [sys.executable, "-m", "safe_modules", "check", "--record", name, *options]
        processes.append(subprocess.Popen([*check, "--", sys.executable, *command], env=os.environ | variables))
    return [each.wait(200) for each in processes]


def judge(capfd, *arguments):
    capfd.readouterr()
    code = cli.main(["check", "--json", "--judge", *map(str, arguments)])
    output, errors = capfd.readouterr()
    return code, {row["name"]: row["verdict"] for row in json.loads(output)["checks"]} if output else errors


@pytest.mark.slow
def test_two_agents_record_to_one_folder(folder, capfd):
    assert record("kit.batches(10_000)", "torchrun", ["trace", "trace"]) == [0, 0]
    assert judge(capfd, "trace", "--replay") == (0, RIGHT)
    assert judge(capfd, "trace", "--require", "gradients")[0] == 1
    assert (folder / "last.pt").read_text() == "precious"
    assert not any(b"a-secret" in each.read_bytes() for each in Path("trace").rglob("*") if each.is_file())
    assert cli.main(["check", "--record", "trace", "--", "true"]) == 2


@pytest.mark.slow
def test_a_task_for_each_rank_with_no_shared_folder(folder, capfd):
    same = "(kit.examples()[step % 20 : step % 20 + 3] for step in range(10**6))"
    assert record(same, "tasks", ["here/node", "there/node"]) == [0, 0]
    assert judge(capfd, "here") == (2, dict.fromkeys(NAMES, "not checked"))
    shutil.move("there", "here/elsewhere")
    assert judge(capfd, "here", "--replay") == (1, RIGHT | {"data": "wrong"})
    assert judge(capfd, "here", "--ignore", "data")[0] == 0


@pytest.mark.slow
@pytest.mark.skipif(not RECORDS_GLOO, reason="this torch has no Flight Recorder for gloo")
@pytest.mark.parametrize("folders", [["trace", "trace"], ["trace/a", "trace/b"]], ids=["shared", "apart"])
def test_a_hang_between_tasks(folder, capfd, folders):
    record("list(kit.batches())[: 2 + 2 * kit.rank()]", "tasks", folders, "--timeout", "25")
    code, verdicts = judge(capfd, "trace")
    assert (code, verdicts["hang"]) == (1, "wrong")


def test_a_recording_of_format_1_is_judged_with_no_torch():
    program = "import sys; sys.modules['torch'] = None; from safe_modules import cli; sys.exit(cli.main(sys.argv[1:]))"
    done = subprocess.run([sys.executable, "-c", program, "check", "--json", "--judge", STORED], capture_output=True)
    verdicts = {row["name"]: row["verdict"] for row in json.loads(done.stdout)["checks"]}
    assert verdicts == RIGHT | {"data": "wrong", "gradients": "not checked", "updates": "not checked"}


class Runs:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: pickle.dumps(Runs()) + b"\n", "cannot read the recording"),
        (lambda text: text.replace(b'trace": 1', b'trace": 2'), "needs a later release"),
        (lambda text: text.replace(b'"is":"Call"', b'"is":"eval"'), "no known form"),
        (lambda text: text.replace(b"\n", b"\n[1]\n", 1), "whose trace it is"),
        (lambda text: text.replace(b'"rank":1', b'"rank":0'), "is there twice"),
    ],
)
def test_a_damaged_recording_is_refused_and_runs_nothing(folder, capfd, damage, words):
    for path in Path(shutil.copytree(STORED, "trace")).rglob("*.trace"):
        path.write_bytes(damage(path.read_bytes()))
    code, errors = judge(capfd, "trace")
    assert code == 2 and words in errors and not Path("ran").exists()
