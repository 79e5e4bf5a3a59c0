from __future__ import annotations

import argparse
import importlib.util
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed.runtime.zero import linear
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from safe_modules.fixes._repro import Outcome, Warnings, fault_if_raises, fault_named, stands_on
from safe_modules.fixes._repro.branching import Towers
from safe_modules.fixes._repro.ranks import on_ranks, random_tensor
from safe_modules.fixes.zero.repro.jobs import CONFIG, Job, compare, start_deepspeed
from safe_modules.fixes.zero.repro.towers import (
    OFFLOAD,
    ZERO_2,
    TowersJob,
    compare_towers,
    gathered_weights,
    initialize,
    run,
    train_plain,
)
from safe_modules.testing import RankFailure


def _warnings(device: str) -> str:
    warnings = Warnings("DeepSpeed")
    initialize(Towers(), TowersJob({"stage": 2}, [], config={"gradient_cliping": 1.0}))
    return warnings.text


def config_keys(device: str) -> Outcome:
    """`initialize` says that it will ignore a misspelled key."""
    is_named = "gradient_cliping" in on_ranks(_warnings, 1, device)[0]
    return Outcome(is_named, f"gradient_cliping is ignored {'with a warning' if is_named else 'silently'}")


def _unbatched_gap(device: str) -> float:
    operands = _operands([(4,), (3, 4), (3,)], device)
    got, expected = (
        torch.autograd.grad(each(*operands).square().sum(), operands) for each in (linear.zero3_linear_wrap, F.linear)
    )
    return max(float((one - other).abs().max()) for one, other in zip(got, expected, strict=True))


@fault_if_raises("inconsistent tensor size")
def zero_linear_dim(device: str) -> Outcome:
    """ZeRO-3's linear has torch's gradients when only the biases are trained, and for an input with no batch."""
    biases = compare(Job(trains=("bias",)), device, known_error="UnboundLocalError")
    if not biases.right:
        return biases
    gap = on_ranks(_unbatched_gap, 1, device)[0]
    return Outcome(gap < 1e-5, f"{biases.figure}, and the gradients for an unbatched input by {gap:.1e}")


MATRIX = [(2, 4), (3, 4), (3,)]


def _operands(shapes: Sequence[tuple[int, ...]], device: str, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    return [random_tensor(*s, seed=n, device=device, dtype=dtype).requires_grad_() for n, s in enumerate(shapes)]


def _loss(*operands: Tensor) -> Tensor:
    return F.linear(*operands).abs().pow(3).sum()


def _gradients(operands: list[Tensor]) -> Tensor:
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(_loss(*operands), operands)])


def _traced(device: str) -> Tensor:
    return torch.fx.symbolic_trace(lambda x, weight, bias: F.linear(x, weight, bias))(*_operands(MATRIX, device))


CALLS = {
    "unbatched": lambda device: _gradients(_operands([(4,), (3, 4), (3,)], device)),
    "vector weight": lambda device: _gradients(_operands([(2, 4), (4,)], device)),
    "complex": lambda device: _gradients(_operands(MATRIX, device, torch.complex64)),
    "hessian": lambda device: torch.func.hessian(_loss)(*_operands(MATRIX, device)),
    "fx": _traced,
}


def _changed_calls(device: str) -> list[str]:
    before = {name: call(device) for name, call in CALLS.items()}
    start_deepspeed()
    with deepspeed.zero.Init(config_dict_or_path=CONFIG):
        nn.Linear(4, 4)
    changed = []
    for name, call in CALLS.items():
        try:
            if not torch.allclose(call(device), before[name], rtol=1e-5, atol=1e-6):
                changed.append(f"{name} is silently wrong")
        except (RuntimeError, torch.fx.proxy.TraceError):
            changed.append(f"{name} raises")
    return changed


def zero_linear_replacement(device: str) -> Outcome:
    """`F.linear` on ordinary tensors gives after `zero.Init` what it gave before."""
    changed = on_ranks(_changed_calls, 2, device)[0]
    return Outcome(not changed, "; ".join([f"{len(CALLS) - len(changed)} of {len(CALLS)} calls unchanged", *changed]))


@stands_on(ZERO_2)
def zero_stale_gradient(device: str) -> Outcome:
    """A tower that a step skips is not updated."""
    routes = [("ab", "ab"), ("a", "a"), ("b", "b")]
    return compare_towers(device, TowersJob({"stage": 3}, routes), TowersJob({"stage": 2, **OFFLOAD}, routes))


@stands_on(ZERO_2)
def zero_offload_accumulation(device: str) -> Outcome:
    """All four micro-batches of a step count, under ZeRO-2 with an offloaded optimizer."""
    return compare_towers(device, TowersJob({"stage": 2, **OFFLOAD}, [("abc", "abc")] * 4, accumulation=4))


@stands_on(ZERO_2)
def zero_accumulation(device: str) -> Outcome:
    """All three micro-batches of each step count, under ZeRO-2."""
    return compare_towers(device, TowersJob({"stage": 2}, [("abc", "abc")] * 6, accumulation=3))


@stands_on(ZERO_2)
def zero_branches(device: str) -> Outcome:
    """Ranks that run different towers under ZeRO-2 end on the weights of one process."""
    return compare_towers(device, TowersJob({"stage": 2}, [("a", "a"), ("a", "b"), ("b", "b"), ("b", "a")]))


class Checkpointed(Towers):
    def tower(self, letter: str, x: Tensor) -> Any:
        return checkpoint(self.towers[letter], x, use_reentrant=True)


def train(device: str, job: TowersJob) -> Tensor:
    return run(initialize(Checkpointed(), job), job)


@stands_on(ZERO_2)
@fault_if_raises("has already been reduced")
def zero_reused_block(device: str) -> Outcome:
    """Under ZeRO-2, a layer that runs twice, each time in a reentrant checkpoint, is trained as in one process."""
    job = TowersJob({"stage": 2, "reduce_bucket_size": 100}, [("abca", "abca")] * 2)
    gap = float((on_ranks(train, 2, device, job)[0] - on_ranks(train_plain, 1, device, job)[0]).abs().max())
    return Outcome(gap < 1e-6, f"weights differ from one process by {gap:.1e}")


def _train_and_discard(device: str, job: TowersJob) -> Tensor:
    engine = initialize(Towers(), job)
    engine.backward(engine(99, dist.get_rank(), "abc"))
    engine.zero_grad()
    return run(engine, job)


@stands_on(ZERO_2)
@fault_if_raises("'NoneType' object is not iterable")
def zero_discarded_batch(device: str) -> Outcome:
    """Under ZeRO-2 and ZeRO-3, a batch whose gradient `zero_grad()` discards leaves no trace in the weights."""
    jobs = [TowersJob({"stage": stage}, [("abc", "abc")] * 2) for stage in (2, 3)]
    expected = on_ranks(train_plain, 1, device, jobs[0])[0]
    gap = max(float((on_ranks(_train_and_discard, 2, device, job)[0] - expected).abs().max()) for job in jobs)
    return Outcome(gap < 1e-6, f"weights differ from one process that never saw the batch by {gap:.1e}")


class _EarlyWrites(TorchDispatchMode):
    def __init__(self, optimizer: Any) -> None:
        super().__init__()
        self.count = 0
        self._in_flight: int | None = None
        self._average, optimizer.average_tensor = optimizer.average_tensor, self._start_reduction

    def _start_reduction(self, buffer: Tensor, *args: Any, **kwargs: Any) -> None:
        self._in_flight = None
        self._average(buffer, *args, **kwargs)
        self._in_flight = buffer.untyped_storage().data_ptr()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.__name__ == "copy_.default":
            self.count += args[0].untyped_storage().data_ptr() == self._in_flight
        return operator(*args, **kwargs or {})


def early_writes(device: str, routes: tuple[str, ...], bucket_size: int = 80) -> int:
    engine = initialize(Towers(), TowersJob({"stage": 2, "overlap_comm": True, "reduce_bucket_size": bucket_size}, []))
    loss = engine(0, dist.get_rank(), routes[dist.get_rank()])
    with _EarlyWrites(engine.optimizer) as writes:
        engine.backward(loss)
    return writes.count


def zero_bucket_swap(device: str) -> Outcome:
    """Under `overlap_comm`, ZeRO-2 never refills the buffer whose reduction it started last.

    On a GPU that reduction runs on another stream, which nothing waits for until the next one starts. CPU ranks have no
    race to lose, but they show the order of the writes.
    """
    count = sum(on_ranks(early_writes, 2, device, ("abc", "abc")))
    return Outcome(not count, f"{count} gradients were written into a buffer that was being reduced")


TRIES = 10


def _wrong_gathers(device: str) -> int:
    start_deepspeed()
    with deepspeed.zero.Init(config_dict_or_path=CONFIG):
        layer = nn.Linear(1 << 22, 2)
    wrong = 0
    for value in range(1, TRIES + 1):
        vars(layer.weight)["ds_tensor"].fill_(value)
        with deepspeed.zero.GatheredParameters([layer.weight, layer.bias]):
            wrong += not layer.weight[:, -1].eq(value).all()
            torch.distributed.barrier()  # A gather that is still running must not outlive its tensors.
    return wrong


def zero_gather_handles(device: str) -> Outcome:
    """A large parameter has arrived when a gather returns, although a small one after it arrives first."""
    wrong = sum(on_ranks(_wrong_gathers, 2, device))
    return Outcome(not wrong, f"{wrong} of {2 * TRIES} gathers returned before the weights had arrived")


def zero_frozen_recompute(device: str) -> Outcome:
    """A partly frozen model trains under ZeRO-3 and non-reentrant checkpointing as it does in one process."""
    job = Job(trains=("block.0.weight", "head.weight"), reentrant=False, norm=True)
    return compare(job, device, known_error="CheckpointError")


def _train_unfrozen(device: str) -> tuple[bool, bool]:
    job, model = TowersJob({"stage": 2}, [("abc", "abc")] * 2), Towers()
    weight = model.stem.weight.requires_grad_(False)
    engine, warnings = initialize(model, job), Warnings("DeepSpeed")
    before = weight.requires_grad_().detach().clone()
    run(engine, job)
    return not weight.equal(before), "stem.weight" in warnings.text


@stands_on(ZERO_2)
def unfrozen_parameter(device: str) -> Outcome:
    """A parameter that is unfrozen after `initialize` is either trained, or named in a warning."""
    is_trained, is_named = on_ranks(_train_unfrozen, 2, device)[0]
    return Outcome(is_trained or is_named, f"trained: {is_trained}, named in a warning: {is_named}")


def _one_for_each_group(optimizer: torch.optim.Optimizer) -> Any:
    return torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda n: 0.9**n, lambda n: 0.0, lambda n: 0.5**n])


def rates(device: str, stage: int | None, schedule: Callable[..., Any] = _one_for_each_group) -> list[list[float]]:
    """Those of the two groups that have a parameter, after each step."""
    model = nn.Linear(4, 4).to(device)
    groups: Any = [{"params": [model.weight], "lr": 0.1}, {"params": [], "lr": 0.2}, {"params": [model.bias]}]
    optimizer, seen = torch.optim.SGD(groups, lr=0.3, momentum=0.9), []
    scheduler = schedule(optimizer)
    if stage is not None:
        start_deepspeed()
        config = CONFIG | {"zero_optimization": {"stage": stage, "reduce_bucket_size": 10_000}}
        engine = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]
    for step in range(4):
        if stage is None:
            optimizer.step()
            scheduler.step()
        else:
            engine.backward(engine(random_tensor(2, 4, seed=step, device=device)).sum())
            engine.step()
        seen.append([optimizer.param_groups[0]["lr"], optimizer.param_groups[-1]["lr"]])
    return seen


@fault_if_raises("zip() argument 2 is longer")
def empty_group_schedule(device: str) -> Outcome:
    """With an empty optimizer group, each other group follows its own schedule under ZeRO-3, as in one process."""
    got, expected = on_ranks(rates, 2, device, 3)[0], on_ranks(rates, 1, device, None)[0]
    return Outcome(got == expected, f"the same rates as in one process: {got == expected}")


def _train_after_a_load(device: str, load_first: bool) -> Tensor:
    job, model, weights = TowersJob({"stage": 2}, [("abc", "abc")] * 2), Towers(), nn.Linear(8, 8).state_dict()
    if load_first:
        model.stem.load_state_dict(weights)
    engine = initialize(model, job)
    if not load_first:
        model.stem.load_state_dict(weights)
    return run(engine, job)


@stands_on(ZERO_2)
def zero_loaded_weights(device: str) -> Outcome:
    """Under ZeRO-2, weights that are loaded after `initialize` are trained from, like those that are loaded before."""
    gap = float(
        (on_ranks(_train_after_a_load, 2, device, False)[0] - on_ranks(_train_after_a_load, 2, device, True)[0])
        .abs()
        .max()
    )
    return Outcome(gap == 0, f"weights differ from those of a run that loads first by {gap:.1e}")


def _gap(device: str, folder: str) -> float:
    job = TowersJob({"stage": 3}, [("abc", "abc")] * 2)
    trained, fresh = initialize(Towers(), job), initialize(Towers(), job)
    saved = run(trained, job)
    trained.save_checkpoint(folder)
    fresh.load_checkpoint(folder, load_module_only=True)
    return float((gathered_weights(fresh.module) - saved).abs().max())


def zero_module_only(device: str) -> Outcome:
    """Under ZeRO-3, `load_checkpoint(load_module_only=True)` gives the model the weights that were saved."""
    with tempfile.TemporaryDirectory() as folder:
        gap = on_ranks(_gap, 2, device, folder)[0]
    return Outcome(gap == 0, f"weights differ from the saved ones by {gap:.1e}")


def save_or_load(device: str, folder: str, load: bool) -> None:
    model = Towers()
    model.stem.requires_grad_(False)
    engine = initialize(model, TowersJob({"stage": 3}, []))
    (engine.load_checkpoint if load else engine.save_checkpoint)(folder)


def zero_world_size(device: str) -> Outcome:
    """A ZeRO-3 checkpoint with a frozen layer, loaded at another world size, raises an error that names the size."""
    with tempfile.TemporaryDirectory() as folder:
        on_ranks(save_or_load, 2, device, folder, False)
        try:
            on_ranks(save_or_load, 1, device, folder, True)
        except RankFailure as failure:
            if "world size" in failure.errors[0]:
                return Outcome(True, "the error names the world size")
            return fault_named("The size of tensor a", failure)
    return Outcome(False, "it was loaded with no error")


def _layers(device: str) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to(device)


def _engine(model: nn.Module, stage: int, own: Any = None, **more: Any) -> Any:
    start_deepspeed()
    is_muon = own is None  # DeepSpeed's Muon needs whole gradients.
    zero = CONFIG["zero_optimization"] | {"stage": stage, "reduce_scatter": not is_muon}  # type: ignore[operator]
    config = CONFIG | {"zero_optimization": zero} | more
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), optimizer=own, config=config)[0]


def _take_steps(engine: Any, steps: range) -> Tensor:
    for step in steps:
        x = random_tensor(12, 8, seed=step, device=engine.device).chunk(dist.get_world_size())[dist.get_rank()]
        engine.backward((engine(x) - x).square().mean() / 10)
        engine.step()
    return gathered_weights(engine.module)


def train_in_groups(device: str, folder: str, resumes: bool, stage: int = 3, is_split: bool = True) -> Tensor:
    model = _layers(device)
    matrices, biases = ([each for each in model.parameters() if each.dim() == dim] for dim in (2, 1))
    groups: Any = [{"params": matrices}, {"params": biases, "weight_decay": 0.0, "lr": 1e-3}]
    optimizer = torch.optim.AdamW(groups if is_split else model.parameters(), lr=1e-2, weight_decay=0.1)
    engine = _engine(model, stage, optimizer, checkpoint={"load_universal": resumes})
    if resumes:
        engine.load_checkpoint(folder)
    else:
        _take_steps(engine, range(2))
        engine.save_checkpoint(folder, "sharded")
    return _take_steps(engine, range(2, 5))


def convert(device: str, folder: str) -> None:
    from deepspeed.checkpoint import ds_to_universal

    if fast_io := getattr(ds_to_universal, "aio_io", None):
        fast_io._available = False  # The converter would first compile DeepNVMe's op, which takes minutes.
    options = {"num_extract_workers": 1, "num_merge_workers": 1, "keep_temp_folder": False, "strict": True}
    places = {"input_folder": f"{folder}/sharded", "output_folder": f"{folder}/universal"}
    ds_to_universal.main(argparse.Namespace(**options, **places, inject_missing_state=True))


def zero_universal_groups(device: str) -> Outcome:
    """With two optimizer groups, one rank goes on from a universal checkpoint as the two that saved it do."""
    with tempfile.TemporaryDirectory() as folder:
        expected = on_ranks(train_in_groups, 2, device, folder, False)[0]
        try:
            on_ranks(convert, 1, device, folder)
        except RankFailure as failure:
            if "exceeds dimension size" not in failure.errors[0]:
                raise
            return Outcome(True, "this release raises when it converts a checkpoint with several groups")
        error = float((on_ranks(train_in_groups, 1, device, folder, True)[0] - expected).abs().max())
    return Outcome(error < 1e-5, f"weights are off by {error:.1e}")


def train_with(device: str, stage: int, make_optimizer: Callable[..., Any]) -> tuple[Tensor, str]:
    warnings, model = Warnings(), _layers(device)
    return _take_steps(_engine(model, stage, make_optimizer(model.parameters(), lr=0.1)), range(2)), warnings.text


def zero_flat_optimizer(device: str) -> Outcome:
    """Adafactor's steps under ZeRO-3 are those without ZeRO, or a warning names Adafactor."""
    (expected, _), (got, said) = (on_ranks(train_with, 2, device, each, torch.optim.Adafactor)[0] for each in (0, 3))
    error, is_named = float((got - expected).abs().max()), "Adafactor" in said
    return Outcome(error < 1e-5 or is_named, f"weights are off by {error:.1e}, named: {is_named}")


def moved_by_muon(device: str, stage: int, clip: float) -> tuple[float, str]:
    torch._dynamo.config.disable = True  # Or each rank would compile Muon's kernels.
    warnings, model = Warnings(), _layers(device)
    before = gathered_weights(model)
    muon = {"type": "Muon", "params": {"lr": 0.02, "torch_adam": True}}
    after = _take_steps(_engine(model, stage, optimizer=muon, gradient_clipping=clip), range(1))
    return float((after - before)[:64].norm()), warnings.text


@stands_on(ZERO_2)
def zero_muon_clip(device: str) -> Outcome:
    """A clip that is far above the gradient's norm leaves Muon's step under ZeRO-2 as it is, or a warning says so."""
    if importlib.util.find_spec("deepspeed.runtime.zero.muon") is None:
        return Outcome(True, "this release has no Muon")
    (expected, _), (got, said) = (on_ranks(moved_by_muon, 2, device, 2, clip)[0] for clip in (0.0, 1.0))
    is_named = "Muon" in said
    return Outcome(
        got > 0.99 * expected or is_named, f"the step is {got / expected:.2f} times as large, named: {is_named}"
    )
