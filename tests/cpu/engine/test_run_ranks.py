import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from safe_modules.testing import RankFailure, run_ranks


def ended(pid):
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline:
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.1)
    return False


def test_results_come_in_rank_order():
    def total(scale):
        dist.all_reduce(values := torch.full((100_000,), scale))
        return dist.get_rank(), values

    results = run_ranks(total, 3, 2.0)
    assert [(rank, values.unique().item()) for rank, values in results] == [(0, 6), (1, 6), (2, 6)]


def test_every_kind_of_failure_is_named():
    def fail():
        dist.barrier()
        if dist.get_rank() == 0:
            raise KeyError("lost")
        if dist.get_rank() == 1:
            time.sleep(0.5)
            os._exit(3)
        time.sleep(600)

    with pytest.raises(RankFailure, match="Traceback") as failure:
        run_ranks(fail, 3)
    assert failure.value.errors == {
        0: "KeyError: 'lost'",
        1: "died with exit code 3",
        2: "was still running after another rank failed",
    }


def test_a_hung_rank_and_its_children_are_ended(tmp_path):
    def hang():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        (tmp_path / "pids").write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}")
        time.sleep(600)

    with pytest.raises(RankFailure, match="rank 0: hung for 3 s"):
        run_ranks(hang, 1, timeout=3)
    assert all(ended(int(pid)) for pid in (tmp_path / "pids").read_text().split())


def test_ranks_do_not_outlive_a_killed_launcher(tmp_path):
    program = """if True:
        import os, time
        from safe_modules.testing import run_ranks
        run_ranks(lambda: (print(os.getpid(), flush=True), time.sleep(600)), 1, backend=None)
    """
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, env=environment) as launcher:
        rank = int(launcher.stdout.readline())
        launcher.kill()
    assert ended(rank)
