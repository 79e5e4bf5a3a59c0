"""A Trainer job that needs our fixes: DDP with an idle parameter, length grouping, and a disk for each node.

As a script it is a torchrun worker, which leaves the patching to `safe-modules run`. Its arguments are its node's
folder, and what it does in its first life at `FATAL_STEP`: "die" or "hang".
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from transformers import TrainerCallback

from safe_modules.fixes._repro.trainer import quiet_trainer, weights
from safe_modules.fixes.data.repro.transformers import DATA, EXAMPLES, GROUPING, pad

EPOCHS, BATCH_SIZE = 3, 4
STEPS_PER_EPOCH = EXAMPLES // (2 * BATCH_SIZE)
SAVED_STEP, FATAL_STEP = STEPS_PER_EPOCH + 2, STEPS_PER_EPOCH + 4  # Both inside the second epoch.


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Embedding(EXAMPLES, 4), nn.Dropout(0.2), nn.Linear(4, 1))
        self.idle = nn.Parameter(torch.ones(4))
        self.seen = []

    def forward(self, input_ids):
        """Its dropout draws more random numbers for a longer batch, so the ranks' generators drift apart."""
        self.seen.append(input_ids[:, 0].tolist())
        return {"loss": self.body(input_ids).square().mean()}


def train(device, folder, callbacks=(), resume=False):
    settings = {"num_train_epochs": EPOCHS, "per_device_train_batch_size": BATCH_SIZE, **GROUPING}
    settings |= {"learning_rate": 0.05, "weight_decay": 0.1, "save_steps": SAVED_STEP, "save_on_each_node": True}
    extras = {"data_collator": pad, "callbacks": list(callbacks)}
    quiet_trainer(device, folder, model := Model(), DATA, extras=extras, **settings).train(resume)
    return {"weights": weights(model).tolist(), "idle": model.idle.tolist(), "batches": model.seen}


class Accident(TrainerCallback):
    def __init__(self, fate):
        self.fate = fate

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == FATAL_STEP:
            dist.barrier()
            # Under NCCL the peer of a dead rank waits, until its agent ends it. Under gloo it would fail too.
            time.sleep(600 if self.fate == "hang" else 0.5)
            os._exit(1)


class SlowFirstRank(TrainerCallback):
    """Gives the other rank time to find in the store what the first attempt left there."""

    def on_epoch_begin(self, args, state, control, **kwargs):
        time.sleep(0.5 if args.process_index == 0 else 0)


def forget_gloo_addresses():
    """The store outlives a restart, and gloo might then dial the dead workers, with or without safe_modules."""
    dist.barrier()
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    for key in store.list_keys():
        if "/cpu/" in key:
            store.delete_key(key)


def main(folder, fate):
    dist.init_process_group("gloo")
    forget_gloo_addresses()
    is_restart = any(folder.glob("checkpoint-*"))
    result = train("cpu", folder, [SlowFirstRank() if is_restart else Accident(fate)], is_restart)
    result |= {"rank": dist.get_rank(), "restarts": int(os.environ["TORCHELASTIC_RESTART_COUNT"])}
    (folder / "result.json").write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
