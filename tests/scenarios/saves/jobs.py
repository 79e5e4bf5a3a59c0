"""Two-rank jobs that save at steps 1 and 2, through each saver."""

import os
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.checkpoint.state_dict
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.utils import ProjectConfiguration
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from transformers import Trainer, TrainerCallback

from safe_modules.fixes._repro import Warnings
from safe_modules.fixes._repro.ranks import whole
from safe_modules.fixes._repro.trainer import Regression, quiet_trainer, regression_data, weights
from safe_modules.fixes.saves.repro.transformers import HAS_SAVES_ON_A_SIGNAL, preempt
from safe_modules.fixes.zero.repro.jobs import start_deepspeed
from safe_modules.testing import enable_cpu_fsdp
from scenarios.saves.accidents import Accident


class AccelerateJob:
    """Stamps the step on everything that it saves. A hook writes one file through `torch.save`, and one in place."""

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
            Path(folder, "step.txt").write_text(str(int(self.hooked)))

    def _load_own_file(self, models, folder):
        self.hooked = torch.load(os.path.join(folder, "ema.pt"))
        self.noted = int(Path(folder, "step.txt").read_text())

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
        steps |= {float(state["step"]) for state in self.optimizer.state.values()} | {float(self.hooked), self.noted}
        is_excused = not (self.series or self.sharded) and "random numbers will differ" in warnings.text
        return steps | (set() if is_excused else {torch.initial_seed()})


class SeriesJob(AccelerateJob):
    series = True

    def save(self, step, accident):
        self.accelerator.project_configuration.iteration = step - 1  # As after the load with which a restart begins.
        super().save(step, accident)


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


class CachedPlansJob(DcpJob):
    """The plan is cached by a save elsewhere, so it has the names of the shards that are about to be overwritten."""

    def save(self, step, accident):
        state, planner = self.state(step), dcp.DefaultSavePlanner(enable_plan_caching=True)
        dcp.save(state, checkpoint_id=f"{self.folder}.other", planner=planner)
        with accident:
            dcp.save(state, checkpoint_id=self.folder, planner=planner)


class AsyncJob(DcpJob):
    def save(self, step, accident):
        state, group = self.state(step), dist.new_group(backend="gloo")
        with accident:
            dcp.async_save(state, checkpoint_id=self.folder, process_group=group).result()


class FileJob:
    def __init__(self, device, folder):
        self.device, self.path = device, Path(folder, "last.pt")

    def save(self, step, accident):
        self.path.parent.mkdir(exist_ok=True)
        with accident:
            if dist.get_rank() == 0:
                torch.save([torch.full((100_000,), step, device=self.device) for _ in range(2)], self.path)

    def load(self):
        return {value for tensor in torch.load(self.path, map_location="cpu") for value in tensor.unique().tolist()}


class ZeroJob:
    """The step is in the client's state, the weights, and each rank's shard of the optimizer."""

    tag, stage = "last", 2

    def __init__(self, device, folder):
        start_deepspeed()
        self.device, self.folder, self.model = device, folder, torch.nn.Linear(32, 32)
        self.adam = torch.optim.AdamW(self.model.parameters(), lr=0.0)
        config = {"train_batch_size": 2, "zero_optimization": {"stage": self.stage, "reduce_bucket_size": 10_000}}
        self.start = lambda: deepspeed.initialize(model=self.model, optimizer=self.adam, config=config)[0]

    def save(self, step, accident):
        for parameter in self.model.parameters():
            parameter.data.fill_(step)
        engine = self.start()
        for _ in range(step):
            engine.backward(engine(torch.ones(32, device=self.device)).sum())
            engine.step()
        with accident:
            engine.save_checkpoint(self.folder, self.tag, {"step": step})

    def load(self):
        step = self.start().load_checkpoint(self.folder)[1]["step"]
        values = {
            v for p in self.model.parameters() for v in deepspeed.utils.safe_get_full_fp32_param(p).flatten().tolist()
        }
        return {step, *values, *(float(state["step"]) for state in self.adam.state.values())}


class NewTagJob(ZeroJob):
    tag, stage = None, 3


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


class SignalledTrainerJob(TrainerJob):
    """Only the second rank gets the signal, as the step begins."""

    def save(self, step, accident):
        class Struck(Trainer):
            def _save_checkpoint(self, *args, **kwargs):
                with accident:
                    super()._save_checkpoint(*args, **kwargs)

        class Scheduler(TrainerCallback):
            def on_step_begin(self, args, state, control, **kwargs):
                if state.global_step == step - 1 and args.process_index == 1:
                    preempt(trainer)

        trainer = self.trainer(Struck, enable_jit_checkpoint=True, save_strategy="no")
        trainer.add_callback(Scheduler())
        trainer.train()


JOBS = {
    "save_state": AccelerateJob,
    "numbered save_state": SeriesJob,
    "sharded save_state": ShardedJob,
    "dcp": DcpJob,
    "dcp, cached plans": CachedPlansJob,
    "dcp, async": AsyncJob,
    "torch.save": FileJob,
    "zero, same tag": ZeroJob,
    "zero, new tag": NewTagJob,
    "trainer": TrainerJob,
    "trainer, same step": OverwritingTrainerJob,
    **({"trainer, on a signal": SignalledTrainerJob} if HAS_SAVES_ON_A_SIGNAL else {}),
}


def save(device, name, folder, step, accident=None):
    JOBS[name](device, str(folder)).save(step, accident := accident or Accident())
    return accident.operations, accident.seconds


def load(device, name, folder):
    """The steps that what was loaded is from, and the warnings."""
    warnings = Warnings()
    return JOBS[name](device, str(folder)).load(), warnings.text
