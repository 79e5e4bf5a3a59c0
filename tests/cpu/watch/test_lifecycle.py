"""Whole jobs, with the watchers' real periods: launchers, restarts, reports, and the ways in which a job ends."""

import contextlib
import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import safe_modules
from safe_modules import cli
from safe_modules.engine.upstream import release_numbers
from safe_modules.testing._ranks import _free_port

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1"}
PRELUDE = """
import datetime, os, sys, threading, time
import safe_modules
safe_modules.patch_all()
import torch, torch.distributed as dist
import torch._dynamo  # Imported later, it would keep the first group and its store for good.

rank = int(os.environ["RANK"])

def start(**options):
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=24), rank=rank, world_size=2, **options)
    torch.manual_seed(0)
    global model, optimizer
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

def train(steps, seconds=0):
    for _ in range(steps):
        model(torch.randn(2, 4) + rank).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(seconds / steps)

def finish():
    assert not [entry for entry in safe_modules.status() if entry.fired or entry.state == "incompatible"]
    global model, optimizer
    model = optimizer = None
    dist.destroy_process_group()
"""


def script(folder, body):
    (path := folder / "job.py").write_text(PRELUDE + textwrap.dedent(body))
    return path


def together(folder, commands, **environment):
    """Each command's exit code and stderr. It is a list of arguments for Python, and then its own variables."""
    with contextlib.ExitStack() as stack:
        processes = []
        for number, (arguments, own) in enumerate(commands):
            log = stack.enter_context((folder / f"{number}.log").open("w"))
            variables = os.environ | ENVIRONMENT | environment | own
            process = subprocess.Popen([sys.executable, *arguments], env=variables, cwd=folder, stderr=log)
            stack.callback(process.wait)
            stack.callback(process.terminate)
            processes.append(process)
        codes = [process.wait(180) for process in processes]
    logs = [(folder / f"{number}.log").read_text() for number in range(len(codes))]
    return codes, [re.sub(r"(?m)^\[Gloo\].*\n|.*hostname of the client socket.*\n", "", log) for log in logs]


def two_ranks(folder, body, **environment):
    """With no launcher, so rank 0 hosts the store."""
    commands = [([script(folder, body)], {"RANK": str(rank)}) for rank in range(2)]
    return together(folder, commands, MASTER_PORT=str(_free_port()), **environment)


def torchrun(*options):
    return ["-m", "torch.distributed.run", *options]


def test_a_sweep_that_keeps_a_model_of_an_earlier_group(tmp_path):
    program = """
        from torch.distributed.fsdp import FullyShardedDataParallel
        from torch.distributed.fsdp.wrap import ModuleWrapPolicy
        from safe_modules.fixes.watch import _stalls
        _stalls._LONG_SECONDS, kept = 1, []
        for depth in (2, 3):
            start(init_method=f"file://{os.getcwd()}/store-{depth}")
            layers = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(depth)))
            policy = ModuleWrapPolicy([torch.nn.Linear])
            model = FullyShardedDataParallel(layers, auto_wrap_policy=policy, device_id=torch.device("cpu"))
            train(3)
            time.sleep(4 * (rank == 0 and depth == 3))
            train(3)
            kept += [model] * (rank == 0)
            dist.barrier()
            del layers
            finish()
            __import__("gc").collect()
    """
    codes, logs = two_ranks(tmp_path, program)
    assert codes == [0, 0] and "safe_modules" not in "".join(logs), logs


def test_a_loop_of_remote_calls_is_no_wait(tmp_path):
    program = """
        from torch.distributed import rpc
        from safe_modules.fixes.watch import _stalls
        _stalls._SHARE_IF_LATE = 0.1
        start()
        options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{os.getcwd()}/rpc", _transports=["uv"])
        rpc.init_rpc(f"rank{rank}", rank=rank, world_size=2, rpc_backend_options=options)
        for _ in range(10 * (rank == 0)):
            future = rpc.rpc_async(1, time.sleep, (0.5,))
            future.wait()
        rpc.shutdown()
        finish()
    """
    codes, logs = two_ranks(tmp_path, program, TP_SOCKET_IFNAME="lo")
    assert codes == [0, 0] and "safe_modules" not in "".join(logs), logs


def test_forks_groups_that_end_and_a_store_that_goes_are_not_noticed(tmp_path):
    program = """
        for attempt in range(4):
            start(init_method=f"file://{os.getcwd()}/store" if attempt % 2 else "env://")
            train(8, seconds=0.3 * attempt)
            assert len(list(torch.utils.data.DataLoader(range(4), num_workers=2))) == 4
            train(8)
            dist.barrier()
            time.sleep(0.3 * rank * (attempt % 2))  # torch may leave the file if both ranks free the store at once.
            finish()
            assert "safe-modules" not in [each.name for each in threading.enumerate()]
            time.sleep(1)
        start()
        train(16, seconds=1)
        dist.barrier()
        if rank == 0:
            os._exit(0)
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        train(16, seconds=2)
        finish()
    """
    codes, (first, second) = two_ranks(tmp_path, program)
    # A call that is under way as the store's process dies makes torch log its failure. No later one may.
    assert codes == [0, 0] and not first and "safe_modules" not in second and second.count("[c10d]") <= 1, second
    assert not (tmp_path / "store").exists()


def test_an_exit_with_a_frozen_store_takes_seconds(tmp_path):
    program = """
        import signal
        start()
        train(4, seconds=1)
        pids = [None, None]
        dist.all_gather_object(pids, os.getpid())
        if rank == 0:
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGSTOP)
            os._exit(0)
        time.sleep(2)
        began = time.monotonic()
        finish()
        os.kill(pids[0], signal.SIGCONT)
        assert time.monotonic() - began < 10
        time.sleep(1)
    """
    assert two_ranks(tmp_path, program)[0] == [0, 0]


def test_a_rank_that_exits_early_is_named_when_its_peer_fails(tmp_path):
    program = """
        start()
        for _ in torch.utils.data.DataLoader(range(5 - 2 * rank)):
            train(1, seconds=0.3)
    """
    codes, (first, _) = two_ranks(tmp_path, program)
    assert codes[0] and re.search(r"rank 1 +has exited, after step 3", first), first
    assert "rank 1 ran out of batches after 3" in first


def test_a_wait_on_the_jobs_own_connection_to_the_store_is_named(tmp_path):
    program = """
        dist.init_process_group("gloo", rank=rank, world_size=2)
        time.sleep(22) if rank else dist.new_group(timeout=datetime.timedelta(seconds=20))
    """
    assert re.search(r"rank 0 +job.py:\d+ +new_group", two_ranks(tmp_path, program)[1][0])


def test_with_no_launcher_the_setting_ends_every_rank(tmp_path):
    program = """
        start()
        model.module.bias.data += rank
        train(4)
        time.sleep(120)
    """
    codes, logs = two_ranks(tmp_path, program, SAFE_MODULES_STOP_ON_FAULT="1")
    assert codes == [1, 1] and "".join(logs).count("[torch.parted-replicas]") == 1


def test_the_example_ends_with_its_cause_in_the_error_file_and_the_report(tmp_path, capsys):
    command = torchrun("--nproc-per-node=4", "--master-addr=127.0.0.1", f"--master-port={_free_port()}")
    variables = {"SAFE_MODULES_STOP_ON_FAULT": "1", "SAFE_MODULES_REPORT": str(tmp_path / "report")}
    (code,), (log,) = together(tmp_path, [([*command, ROOT / "examples/hang.py"], variables)])
    assert code and "FaultFound" in log.partition("Root Cause")[2], log

    shown = re.search(
        r"```text\n(safe_modules: \[torch.stalled-ranks.*?)```", (ROOT / "README.md").read_text(), re.DOTALL
    )
    assert cli.main(["explain", str(tmp_path / "report")]) == 0
    explained = capsys.readouterr().out
    has_a_recorder = release_numbers(torch.__version__) >= (2, 11)  # Without it, the call in backward has no name.
    for row in shown[1].splitlines()[1:]:
        assert (row in log and row.strip() in explained) or ("in backward" in row and not has_a_recorder), (row, log)
    cli.main(["explain", "--json", str(tmp_path / "report")])
    ((fired,),) = (attempt["fired"] for attempt in json.loads(capsys.readouterr().out)["attempts"])
    assert fired["finding"]["proven"] and [place["ranks"] for place in fired["finding"]["places"]] == [[0], [1, 2, 3]]


@pytest.mark.skipif(not hasattr(torch.distributed.Store, "list_keys"), reason="gloo's old addresses cannot be cleared")
def test_two_nodes_believe_nothing_from_before_a_restart_and_find_what_comes_after(tmp_path):
    program = """
        from scenarios.no_harm.two_nodes_job import forget_gloo_addresses
        is_restarted = os.path.exists(f"attempt{rank}")
        open(f"attempt{rank}", "w").close()
        dist.init_process_group("gloo")
        forget_gloo_addresses()
        torch.manual_seed(int(is_restarted))  # The same samples as before, with other values.
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        train(8)
        time.sleep(4)
        if not is_restarted:
            sys.exit(1) if rank else time.sleep(120)
        assert not any(entry.fired for entry in safe_modules.status())
        model.module.bias.data += rank
        train(8)
        time.sleep(6)
        dist.barrier()
        os._exit(0)
    """
    options = "--nnodes=2", "--max-restarts=1", "--rdzv-backend=c10d", "--rdzv-id=job", "--local-addr=127.0.0.1"
    node = torchrun(*options, f"--rdzv-endpoint=127.0.0.1:{_free_port()}", script(tmp_path, program))
    paths = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    codes, logs = together(tmp_path, [(node, {})] * 2, PYTHONPATH=paths)
    assert codes == [0, 0], logs
    assert re.findall(r"safe_modules: \[(.*?)\]", "".join(logs)) == ["torch.parted-replicas"]
    assert "equal before step 8, and differ before step 16" in "".join(logs)


def test_a_pin_to_the_last_release_turns_none_of_it_on(tmp_path):
    program = """
        start()
        model.module.bias.data += float("nan")
        train(4, seconds=1)
        assert not [name for name in sys.modules if name.startswith("safe_modules.fixes.watch._")]
        dist.barrier()
        finish()
    """
    assert two_ranks(tmp_path, program, SAFE_MODULES_ONLY="0.2.0") == ([0, 0], ["", ""])


def test_one_process_is_told_of_its_nan_weights_eight_steps_later(python):
    program = """
        import safe_modules, torch
        safe_modules.patch_all()
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(1, 20):
            model(torch.full((2,), float("nan") if step == 11 else 1.0)).backward()
            optimizer.step()
    """
    assert "The loss was first not finite in step 11." in python(program).stderr


def test_a_wrong_value_of_the_setting_is_refused_at_the_start(monkeypatch):
    monkeypatch.setenv("SAFE_MODULES_STOP_ON_FAULT", "maybe")
    with pytest.raises(ValueError, match="SAFE_MODULES_STOP_ON_FAULT must be 1 or 0"):
        safe_modules.patch_all(only=())
