"""Healthy runs with every fix on at once, beside stock: the same bits, the same collectives, and no intervention.

Each run saves on its way, and is then resumed from there in new processes.
"""

import contextlib
import importlib
import itertools
import random
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState
from peft import LoraConfig, get_peft_model
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM, TrainerCallback

import safe_modules
from safe_modules.fixes._repro.trainer import SIZES, fsdp_settings, quiet_trainer, token_data
from safe_modules.testing import enable_cpu_fsdp
from scenarios import GLOO_ALWAYS_SUMS, fired, patched, recorded_collectives, stock
from scenarios.watch.jobs import hurry, let_the_watchers_catch_up

SAVED_STEP, STEPS = 1, 3


class Run(NamedTuple):
    strategy: str
    loop: str
    extras: tuple[str, ...]

    def __str__(self):
        return "-".join([self.strategy, self.loop, *self.extras])

    def exists(self):
        # accelerate and Trainer set tensor parallelism up only on accelerators, and stock's LoRA for it is a fault.
        return self.strategy != "tp" or (self.loop == "bare" and "lora" not in self.extras)

    def faults_of_resume(self):
        """The fixes for what stock may get wrong when it resumes this run. Which it does depends on the release."""
        faults = {"accelerate.data-order"} if self.loop == "accelerate" else set()
        if self.strategy.startswith("fsdp") and self.loop != "bare":
            faults |= {"accelerate.fsdp-optimizer-resume"}
        if self.strategy == "fsdp1" and self.loop != "bare" and "lora" in self.extras:
            faults |= {"peft.fsdp-adapter-load"}
        return faults


STRATEGIES = ("plain", "ddp", "fsdp1", "fsdp2", "tp", "zero1", "zero2", "zero3")
EXTRAS = ((), ("bf16",), ("lora",), ("compile",), ("bf16", "lora", "compile"))
RUNS = [Run(*run) for run in itertools.product(STRATEGIES, ("bare", "accelerate", "trainer"), EXTRAS)]
RUNS = [run for run in RUNS if run.exists()]
_chance = random.Random(0)
# Each strategy in each loop once, with seeded extras. A compiled run compiles four times over, which under the others
# takes from 20 seconds to two minutes.
_QUICK = [run for run in RUNS if "compile" not in run.extras or run.strategy in ("plain", "ddp", "zero1")]
SHARE = [_chance.choice(list(runs)) for _, runs in itertools.groupby(_QUICK, lambda run: run[:2])]
# In this one, the second rank holds no element of any trained parameter.
SHARE += [run for run in RUNS if str(run) == "fsdp1-bare-lora" and run not in SHARE]
# For `make test`, each strategy's least involved.
ONE_EACH = [min((r for r in SHARE if r.strategy == each), key=lambda r: "compile" in r.extras) for each in STRATEGIES]


def _zero():
    """Not imported above, so that a host without DeepSpeed has the other runs."""
    return importlib.import_module("safe_modules.fixes.zero.repro.jobs")


with contextlib.suppress(ModuleNotFoundError):
    _zero()  # Or each rank would import it anew.


def _zero_config(run):
    _zero().start_deepspeed()
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 1.0,  # Trainer's max_grad_norm, which older releases ignore without it.
        "bf16": {"enabled": "bf16" in run.extras},
        "zero_optimization": {"stage": int(run.strategy[-1]), "reduce_bucket_size": 2000},
    }


def _optimizer(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01, foreach=False)


def _save_or_load(run, model, optimizer, folder, load):
    """As each strategy's own documentation does it."""
    if run.strategy.startswith("zero"):
        (model.load_checkpoint if load else model.save_checkpoint)(folder)
    elif run.strategy in ("plain", "ddp"):
        if load:
            for holder, state in zip((model, optimizer), torch.load(folder / "state.pt", "cpu"), strict=True):
                holder.load_state_dict(state)
        elif dist.get_rank() == 0:
            torch.save([model.state_dict(), optimizer.state_dict()], folder / "state.pt")
    else:
        state = dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(model, optimizer), strict=True))
        (dcp.load if load else dcp.save)(state, checkpoint_id=folder)
        if load:
            set_state_dict(model, optimizer, **state)


def _bare(device, run, model, folder, start, after_step):
    engine = None
    if run.strategy == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model.to(device))
    elif run.strategy == "fsdp1":
        model = FullyShardedDataParallel(model, device_id=torch.empty(0, device=device).device, use_orig_params=True)
    elif run.strategy == "fsdp2":
        fully_shard(model, mesh=init_device_mesh(device, (2,)))
    elif run.strategy.startswith("zero"):
        model = engine = _zero().deepspeed.initialize(
            model=model, optimizer=_optimizer(model), config=_zero_config(run)
        )[0]
    elif run.strategy == "plain":
        model.to(device)
    optimizer = engine or _optimizer(model)
    share = 0 if run.strategy == "tp" else dist.get_rank()
    if start:
        _save_or_load(run, model, optimizer, folder, load=True)
    batches = list(DataLoader(token_data(), batch_size=2))[share::2]
    for step, batch in enumerate(batches[start:STEPS], start + 1):
        with torch.autocast(device, torch.bfloat16, enabled="bf16" in run.extras and engine is None):
            loss = model(**{name: value.to(device) for name, value in batch.items()}).loss
        engine.backward(loss) if engine else loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step(step)
        if step == SAVED_STEP:
            _save_or_load(run, model, optimizer, folder, load=False)


def _accelerate(device, run, model, folder, start, after_step):
    options = {"cpu": device == "cpu"}
    if run.strategy.startswith("fsdp"):
        version = int(run.strategy[-1])
        options = {"fsdp_plugin": FullyShardedDataParallelPlugin(version, use_orig_params=version == 1 or None)}
    elif run.strategy.startswith("zero"):
        options = {"deepspeed_plugin": DeepSpeedPlugin(_zero_config(run), zero3_init_flag=False)}
    accelerator = Accelerator(mixed_precision="bf16" if "bf16" in run.extras else "no", **options)
    loader = DataLoader(token_data(), batch_size=2, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, _optimizer(model), loader)
    if start:
        accelerator.load_state(folder)
        loader = accelerator.skip_first_batches(loader, start)
    for step, batch in enumerate(itertools.islice(loader, STEPS - start), start + 1):
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
        after_step(step)
        if step == SAVED_STEP:
            accelerator.save_state(folder)


def _trainer(device, run, model, folder, start, after_step):
    class Steps(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            after_step(state.global_step)
            control.should_save = state.global_step == SAVED_STEP

    settings = {"max_steps": STEPS, "save_strategy": "no", "bf16": "bf16" in run.extras, "optim": "adamw_torch"}
    if device == "cpu":  # FSDP and ZeRO need `use_cpu` off, and Trainer then asks a GPU whether it has bf16.
        transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    if run.strategy.startswith("fsdp"):
        settings |= fsdp_settings(device, int(run.strategy[-1]), "SHARDED_STATE_DICT")
    elif run.strategy.startswith("zero"):
        settings |= {"deepspeed": _zero_config(run), "use_cpu": False}
    trainer = quiet_trainer(device, folder, model, token_data(), extras={"callbacks": [Steps()]}, **settings)
    trainer.train(resume_from_checkpoint=bool(start))


def _local(parameter):
    tensor = getattr(parameter, "ds_tensor", parameter)
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).flatten().tolist()


class Result(NamedTuple):
    weights: dict[int, list]
    """After each step."""
    collectives: list[str]
    """Of the last step."""
    fired: set[str]


def _train(device, run, pretrained, folder, start):
    torch.manual_seed(0)
    hurry(stalls=False)
    model = LlamaForCausalLM.from_pretrained(pretrained, **{"tp_plan": "auto"} if run.strategy == "tp" else {}).train()
    if "lora" in run.extras:
        # Without a bias, Trainer's second group is empty, which stock DeepSpeed gets wrong.
        has_bias = run.loop == "trainer" and run.strategy.startswith("zero")
        model = get_peft_model(
            model, LoraConfig(target_modules=["v_proj"], init_lora_weights=False, lora_bias=has_bias)
        )
    if "compile" in run.extras:
        next(module for name, module in model.named_modules() if name.endswith("layers.0")).compile(backend="aot_eager")
    recording, names, weights = recorded_collectives(), [], {}

    def after_step(step):
        if step == STEPS:
            recording.__exit__(None, None, None)
        weights[step] = [_local(parameter) for parameter in model.parameters()]
        if step == STEPS - 1:
            names.append(recording.__enter__())

    is_sharded_by_accelerate = run.loop != "bare" and run.strategy.startswith(("fsdp", "zero"))
    if is_sharded_by_accelerate and device == "cpu":
        enable_cpu_fsdp()  # For ZeRO too, or accelerate takes each CPU rank for a job of its own.
    loop = {"bare": _bare, "accelerate": _accelerate, "trainer": _trainer}[run.loop]
    loop(device, run, model, folder, start, after_step)
    if is_sharded_by_accelerate:
        assert AcceleratorState().num_processes == dist.get_world_size()
        assert AcceleratorState().distributed_type.name == ("FSDP" if "fsdp" in run.strategy else "DEEPSPEED")
    if run.strategy == "fsdp2" and device == "cpu" and GLOO_ALWAYS_SUMS:  # Its reduce-scatters are all-reduces then.
        names[0] = [name for name in names[0] if name != "c10d::allreduce_"]
    if any(entry.state == "active" for entry in safe_modules.status()):
        let_the_watchers_catch_up()
    return Result(weights, names[0], set(fired()))


def _create(device, folder):
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(**SIZES, use_cache=False)).save_pretrained(folder)


def _after_the_save(results):
    return [{step: weights for step, weights in result.weights.items() if step > SAVED_STEP} for result in results]


class TestNoHarm:
    def pytest_generate_tests(self, metafunc):
        runs = RUNS if metafunc.config.getoption("exhaustive") else SHARE
        marked = [pytest.param(run, marks=[pytest.mark.quick] * (run in ONE_EACH)) for run in runs]
        metafunc.parametrize("run", marked, ids=str)

    @pytest.fixture(scope="class")
    @staticmethod
    def pretrained(tmp_path_factory):
        stock(_create, 1, "cpu", folder := tmp_path_factory.mktemp("pretrained"))
        return folder

    def test_a_healthy_run_is_unchanged(self, device, pretrained, tmp_path, run):
        def train(launch, start):
            (folder := tmp_path / launch.__name__).mkdir(exist_ok=True)
            return launch(_train, 1 if run.strategy == "plain" else 2, device, run, pretrained, folder, start)

        def with_flags(results):
            """FSDP2's ranks first tell each other which gradients they have."""
            before = {"c10d::_reduce_scatter_base_": ["c10d::allreduce_"]} if run.strategy == "fsdp2" else {}
            names = ([each for name in r.collectives for each in (*before.get(name, ()), name)] for r in results)
            return [result._replace(collectives=each) for result, each in zip(results, names, strict=True)]

        unbroken = train(stock, 0)
        assert train(patched, 0) == with_flags(unbroken)
        assert all(result.collectives or run.strategy == "plain" for result in unbroken)
        assert any(result.weights[1] != result.weights[STEPS] for result in unbroken), "nothing was trained"

        resumed, expected = train(patched, SAVED_STEP), _after_the_save(unbroken)
        assert _after_the_save(resumed) == expected
        stock_resumed = with_flags(train(stock, SAVED_STEP))
        assert [result.collectives for result in resumed] == [result.collectives for result in stock_resumed]
        interventions = set().union(*(result.fired for result in resumed))
        if _after_the_save(stock_resumed) == expected:
            assert not interventions, "stock resumes this run rightly"
        else:
            assert interventions and interventions <= run.faults_of_resume()
