import os
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from safe_modules.fixes._repro import Outcome
from safe_modules.fixes._repro.ranks import on_ranks
from safe_modules.fixes.saves.repro import Fatal, die, run_until_killed


class _Preempted(dcp.DefaultSavePlanner):
    def finish_plan(self, new_plan: Any) -> Any:
        time.sleep(1)  # Its peer writes meanwhile.
        die()


def _save_dcp_twice(device: str, folder: str) -> None:
    rank = dist.get_rank()
    for step in (1, 2):
        planner = _Preempted() if (step, rank) == (2, 1) else None
        dcp.save({f"shard {rank}": torch.tensor(step, device=device)}, checkpoint_id=folder, planner=planner)


def _load_dcp(device: str, folder: str) -> list[int]:
    state = {f"shard {rank}": torch.tensor(0, device=device) for rank in range(2)}
    dcp.load(state, checkpoint_id=folder)
    return sorted(set(map(int, state.values())))


def dcp_torn_overwrite(device: str) -> Outcome:
    """After one rank is killed in the second save to a folder, every shard loads from the same step."""
    with tempfile.TemporaryDirectory() as folder:
        run_until_killed(_save_dcp_twice, 2, device, folder)
        steps = on_ranks(_load_dcp, 1, device, folder)[0]
    return Outcome(steps == [1], f"loads shards of step {' and of step '.join(map(str, steps))}")


def _save_file_twice(device: str, path: str) -> None:
    torch.save({"step": torch.tensor(1, device=device)}, path)
    torch.save({"step": torch.tensor(2, device=device), "note": Fatal()}, path)


def _load_file(device: str, path: str) -> int:
    return int(torch.load(path)["step"])


def torn_file(device: str) -> Outcome:
    """A loop that is killed while it saves over `last.pt` still has the earlier file."""
    with tempfile.TemporaryDirectory() as folder:
        run_until_killed(_save_file_twice, 1, device, path := os.path.join(folder, "last.pt"))
        if not os.path.getsize(path):
            return Outcome(False, "last.pt is empty")
        (step,) = on_ranks(_load_file, 1, device, path)
    return Outcome(step == 1, f"last.pt holds step {step}")
