import os
import tempfile
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor, nn

from safe_modules.fixes._repro import Outcome, stands_on
from safe_modules.fixes._repro.ranks import on_ranks, random_tensor
from safe_modules.fixes.saves.repro import die, run_until_killed
from safe_modules.fixes.zero.repro.jobs import start_deepspeed
from safe_modules.fixes.zero.repro.towers import ZERO_2

_CONFIG = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000}}


def _train(device: str, folder: str, is_killed: bool) -> Tensor:
    start_deepspeed()
    torch.manual_seed(0)
    model = nn.Linear(8, 8)
    engine: Any = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=_CONFIG)[0]
    if os.path.exists(folder):
        engine.load_checkpoint(folder)
    while engine.global_steps < 3:
        engine.backward(engine(random_tensor(2, 8, seed=engine.global_steps, device=device)).square().mean())
        engine.step()
        if is_killed and engine.global_steps == 2:
            # The weights are on disk by now. Both ranks die before their shards of the optimizer are.
            engine.optimizer.state_dict = lambda: die(dist.barrier())
        engine.save_checkpoint(folder, tag="last")
    return nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


@stands_on(ZERO_2)
def torn_tag(device: str) -> Outcome:
    """A ZeRO job that is killed while it saves over its tag, and restarted, ends on the weights of an unbroken one."""
    with tempfile.TemporaryDirectory() as folder:
        unbroken = on_ranks(_train, 2, device, f"{folder}/unbroken", False)[0]
        run_until_killed(_train, 2, device, f"{folder}/run", True)
        gap = float((on_ranks(_train, 2, device, f"{folder}/run", False)[0] - unbroken).abs().max())
    return Outcome(gap == 0, f"the restart ends {gap:.2g} from the unbroken run")
