"""Two-rank jobs that save at steps 1 and 2, through each saver, and the accidents that can stop the second save."""

import os
import resource
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.checkpoint.state_dict
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.utils import ProjectConfiguration
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from transformers import Trainer

from safe_modules.repro._accident import die
from safe_modules.repro._logs import Warnings
from safe_modules.repro._tp import whole
from safe_modules.repro._trainer import Regression, quiet_trainer, regression_data, weights
from safe_modules.testing import enable_cpu_fsdp

FILE_OPERATIONS = {"open", "os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.utime"}


class Accident:
    """Strikes one rank inside the `with` block. One that strikes nobody measures the block instead."""

    def __init__(self, kind=None, rank=None, when=None):
        self.kind, self.rank, self.when = kind, rank, when
        self.operations = self.seconds = 0

    def __repr__(self):
        return f"{self.kind} {self.when} on rank {self.rank}"

    def __enter__(self):
        dist.barrier()
        self._is_armed, self._start = True, time.perf_counter()
        self._kind = self.kind if self.rank == dist.get_rank() else None
        sys.addaudithook(self._audit)
        if self._kind == "moment":
            threading.Timer(self.when, die).start()

    def _audit(self, event, args):
        is_import = event == "open" and str(args[0]).endswith((".py", ".pyc"))
        if self._is_armed and event in FILE_OPERATIONS and not is_import:
            if self._kind == "operation" and self.operations == self.when:
                die()
            if self._kind == "full disk":  # Not earlier, since the ranks meet through a store in a file.
                signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                resource.setrlimit(resource.RLIMIT_FSIZE, (self.when, resource.RLIM_INFINITY))
            self.operations += 1

    def __exit__(self, *_):
        self._is_armed, self.seconds = False, time.perf_counter() - self._start
        if self._kind == "moment":
            time.sleep(60)  # The save was quicker than the timer.


class AccelerateJob:
    """Stamps the step on everything that it saves, a hook's file included."""

    series = sharded = False

    def __init__(self, device, folder, on_each_node=False):
        if self.sharded and device == "cpu":
            enable_cpu_fsdp()
        plugin = (
            FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
            if self.sharded
            else None
        )
        project = ProjectConfiguration(
            folder, automatic_checkpoint_naming=self.series, total_limit=1, save_on_each_node=on_each_node
        )
        self.accelerator = Accelerator(
            cpu=device == "cpu" and not self.sharded, fsdp_plugin=plugin, project_config=project
        )
        self.folder, self.device, self.hooked = None if self.series else folder, device, torch.tensor(0)
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(32, 32))
        self.model, self.optimizer = self.accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        self.accelerator.register_save_state_pre_hook(self._save_own_file)
        self.accelerator.register_load_state_pre_hook(self._load_own_file)

    def _save_own_file(self, models, weights, folder):
        if self.accelerator.is_local_main_process:
            torch.save(self.hooked, os.path.join(folder, "ema.pt"))

    def _load_own_file(self, models, folder):
        self.hooked = torch.load(os.path.join(folder, "ema.pt"))

    def save(self, step, accident):
        for _ in range(step):
            self.model(torch.ones(32, device=self.device)).sum().backward()
            self.optimizer.step()
        for parameter in self.model.parameters():
            parameter.data.fill_(step)
        self.hooked = torch.tensor(step)
        torch.manual_seed(step)
        with accident:
            self.accelerator.save_state(self.folder)

    def load(self):
        warnings = Warnings()
        self.accelerator.load_state(self.folder, map_location="cpu")
        steps = {value for p in self.model.parameters() for value in whole(p).flatten().tolist()}
        steps |= {float(state["step"]) for state in self.optimizer.state.values()} | {float(self.hooked)}
        is_excused = not (self.series or self.sharded) and "random numbers will differ" in warnings.text
        return steps | (set() if is_excused else {torch.initial_seed()})


class SeriesJob(AccelerateJob):
    series = True


class ShardedJob(AccelerateJob):
    sharded = True


class DcpJob:
    def __init__(self, device, folder):
        self.mesh, self.folder = init_device_mesh(device, (dist.get_world_size(),)), folder

    def state(self, step):
        return {
            n: distribute_tensor(torch.full((32, 32), float(step)), self.mesh, [Shard(0)])
            for n in ("weight", "exp_avg")
        }

    def save(self, step, accident):
        state = self.state(step)
        with accident:
            dcp.save(state, checkpoint_id=self.folder)

    def load(self):
        dcp.load(state := self.state(0), checkpoint_id=self.folder)
        return {value for tensor in state.values() for value in whole(tensor).flatten().tolist()}


class TrainerJob:
    """Its oracle is stricter: a restart must end on the weights of an unbroken run, dropout included."""

    overwrites = False

    def __init__(self, device, folder, on_each_node=False):
        self.device, self.folder, self.on_each_node = device, folder, on_each_node

    def trainer(self, kind=Trainer, **settings):
        settings |= {
            "max_steps": 3,
            "save_total_limit": 1,
            "save_on_each_node": self.on_each_node,
            "learning_rate": 0.1,
        }
        return quiet_trainer(self.device, self.folder, Regression(), regression_data(), kind, **settings)

    def save(self, step, accident):
        class Stopping(Trainer):
            def _save_checkpoint(self, *args):
                with accident:
                    super()._save_checkpoint(*args)
                self.control.should_training_stop = True

        self.trainer(Stopping, save_steps=1 if self.overwrites else step).train()

    def load(self):
        unbroken, steps = self.trainer(save_strategy="no"), []
        unbroken.train()
        restarted = self.trainer(save_strategy="no")
        restarted.model.register_forward_hook(lambda *_: steps.append(1))
        restarted.train(resume_from_checkpoint=True)
        return {3 - len(steps)} if torch.equal(weights(restarted.model), weights(unbroken.model)) else {"other weights"}


class OverwritingTrainerJob(TrainerJob):
    overwrites = True


JOBS = {
    "save_state": AccelerateJob,
    "numbered save_state": SeriesJob,
    "sharded save_state": ShardedJob,
    "dcp": DcpJob,
    "trainer": TrainerJob,
    "trainer, same step": OverwritingTrainerJob,
}


def save(device, name, folder, step, accident=None):
    JOBS[name](device, str(folder)).save(step, accident := accident or Accident())
    return accident.operations, accident.seconds


def load(device, name, folder):
    """The steps that what was loaded is from, and the warnings."""
    warnings = Warnings()
    return JOBS[name](device, str(folder)).load(), warnings.text
