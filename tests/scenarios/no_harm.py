"""Healthy runs with every fix on at once, beside stock: the same bits, the same collectives, and no intervention."""

import itertools
import random
from typing import NamedTuple

import deepspeed
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM, TrainerCallback

from safe_modules.repro._trainer import SIZES, fsdp_settings, quiet_trainer, token_data
from safe_modules.repro._zero import start_deepspeed
from safe_modules.testing import enable_cpu_fsdp
from scenarios import fired, patched, recorded_collectives, stock

STEPS = 3


class Run(NamedTuple):
    strategy: str
    loop: str
    extras: tuple[str, ...]

    def __str__(self):
        return "-".join([self.strategy, self.loop, *self.extras])

    def exists(self):
        # accelerate and Trainer set tensor parallelism up only on accelerators, and stock's LoRA for it is a fault.
        return self.strategy != "tp" or (self.loop == "bare" and "lora" not in self.extras)


STRATEGIES = ("plain", "ddp", "fsdp1", "fsdp2", "tp", "zero1", "zero2", "zero3")
EXTRAS = ((), ("bf16",), ("lora",), ("compile",), ("bf16", "lora", "compile"))
RUNS = [Run(*run) for run in itertools.product(STRATEGIES, ("bare", "accelerate", "trainer"), EXTRAS)]
RUNS = [run for run in RUNS if run.exists()]
_chance = random.Random(0)
# Each strategy in each loop once, with seeded extras.
SHARE = [_chance.choice(list(runs)) for _, runs in itertools.groupby(RUNS, lambda run: run[:2])]


def _zero_config(run):
    start_deepspeed()
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 1,
        "bf16": {"enabled": "bf16" in run.extras},
        "zero_optimization": {"stage": int(run.strategy[-1]), "reduce_bucket_size": 2000},
    }


def _optimizer(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01, foreach=False)


def _bare(device, run, model, folder):
    engine = None
    if run.strategy == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model.to(device))
    elif run.strategy == "fsdp1":
        model = FullyShardedDataParallel(model, device_id=torch.empty(0, device=device).device, use_orig_params=True)
    elif run.strategy == "fsdp2":
        fully_shard(model, mesh=init_device_mesh(device, (2,)))
    elif run.strategy.startswith("zero"):
        model = engine = deepspeed.initialize(model=model, optimizer=_optimizer(model), config=_zero_config(run))[0]
    elif run.strategy == "plain":
        model.to(device)
    optimizer = engine or _optimizer(model)
    share = 0 if run.strategy == "tp" else dist.get_rank()
    for batch in list(DataLoader(token_data(), batch_size=2))[share::2][:STEPS]:
        with torch.autocast(device, torch.bfloat16, enabled="bf16" in run.extras and engine is None):
            loss = model(**{name: value.to(device) for name, value in batch.items()}).loss
        engine.backward(loss) if engine else loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


def _accelerate(device, run, model, folder):
    options = {"cpu": device == "cpu"}
    if run.strategy.startswith("fsdp"):
        if device == "cpu":
            enable_cpu_fsdp()
        version = int(run.strategy[-1])
        options = {"fsdp_plugin": FullyShardedDataParallelPlugin(version, use_orig_params=version == 1 or None)}
    elif run.strategy.startswith("zero"):
        options = {"deepspeed_plugin": DeepSpeedPlugin(_zero_config(run), zero3_init_flag=False)}
    accelerator = Accelerator(mixed_precision="bf16" if "bf16" in run.extras else "no", **options)
    loader = DataLoader(token_data(), batch_size=2, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, _optimizer(model), loader)
    for batch in itertools.islice(loader, STEPS):
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
        yield


def _trainer(device, run, model, folder, after_step):
    class Steps(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            after_step()

    settings = {"max_steps": STEPS, "save_strategy": "no", "bf16": "bf16" in run.extras, "optim": "adamw_torch"}
    if device == "cpu":  # FSDP and ZeRO need `use_cpu` off, and Trainer then asks a GPU whether it has bf16.
        transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    if run.strategy.startswith("fsdp"):
        settings |= fsdp_settings(device, int(run.strategy[-1]), "SHARDED_STATE_DICT")
    elif run.strategy.startswith("zero"):
        settings |= {"deepspeed": _zero_config(run), "use_cpu": False}
    quiet_trainer(device, folder, model, token_data(), extras={"callbacks": [Steps()]}, **settings).train()


def _local(parameter):
    tensor = getattr(parameter, "ds_tensor", parameter)
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).flatten().tolist()


def _train(device, run, folder):
    torch.manual_seed(0)
    model = LlamaForCausalLM.from_pretrained(folder, **{"tp_plan": "auto"} if run.strategy == "tp" else {}).train()
    if "lora" in run.extras:
        # Without a bias, Trainer's second group is empty. Stock DeepSpeed 0.17 drops it, and the scheduler then raises.
        has_bias = run.loop == "trainer" and run.strategy.startswith("zero")
        model = get_peft_model(
            model, LoraConfig(target_modules=["v_proj"], init_lora_weights=False, lora_bias=has_bias)
        )
    if "compile" in run.extras:
        next(module for name, module in model.named_modules() if name.endswith("layers.0")).compile(backend="aot_eager")
    recording, names, snapshots = recorded_collectives(), [], []

    def after_step():
        if len(snapshots) == STEPS - 1:
            recording.__exit__(None, None, None)
        snapshots.append([_local(parameter) for parameter in model.parameters()])
        if len(snapshots) == STEPS - 1:
            names.append(recording.__enter__())

    if run.loop == "trainer":
        _trainer(device, run, model, folder, after_step)
    else:
        for _ in {"bare": _bare, "accelerate": _accelerate}[run.loop](device, run, model, folder):
            after_step()
    if run.loop != "bare" and run.strategy.startswith(("fsdp", "zero")):
        assert AcceleratorState().distributed_type.name == ("FSDP" if "fsdp" in run.strategy else "DEEPSPEED")
    return snapshots, names[0], fired()


def _create(device, folder):
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(**SIZES, use_cache=False)).save_pretrained(folder)


class TestNoHarm:
    def pytest_generate_tests(self, metafunc):
        metafunc.parametrize("run", RUNS if metafunc.config.getoption("exhaustive") else SHARE, ids=str)

    def test_a_healthy_run_is_unchanged(self, device, tmp_path, run):
        stock(_create, 1, device, tmp_path)
        world_size = 1 if run.strategy == "plain" else 2
        expected, got = (launch(_train, world_size, device, run, tmp_path) for launch in (stock, patched))
        for (weights, names, interventions), (stock_weights, stock_names, _) in zip(got, expected, strict=True):
            assert (interventions, names) == ({}, stock_names)
            assert weights == stock_weights
            assert names or world_size == 1
        assert any(weights[0] != weights[-1] for weights, _, _ in got), "nothing was trained"
