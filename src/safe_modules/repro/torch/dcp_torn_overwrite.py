"""After one rank is killed in the second save to a folder, every shard loads from the same step."""

import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from safe_modules.repro import Outcome
from safe_modules.repro._accident import die, run_until_killed
from safe_modules.repro._ranks import on_ranks


class _Preempted(dcp.DefaultSavePlanner):
    def finish_plan(self, new_plan: Any) -> Any:
        time.sleep(1)  # Its peer writes meanwhile.
        die()


def _save_twice(device: str, folder: str) -> None:
    rank = dist.get_rank()
    for step in (1, 2):
        planner = _Preempted() if (step, rank) == (2, 1) else None
        dcp.save({f"shard {rank}": torch.tensor(step, device=device)}, checkpoint_id=folder, planner=planner)


def _load(device: str, folder: str) -> list[int]:
    state = {f"shard {rank}": torch.tensor(0, device=device) for rank in range(2)}
    dcp.load(state, checkpoint_id=folder)
    return sorted(set(map(int, state.values())))


def check(device: str) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        run_until_killed(_save_twice, 2, device, folder)
        steps = on_ranks(_load, 1, device, folder)[0]
    return Outcome(steps == [1], f"loads shards of step {' and of step '.join(map(str, steps))}")
