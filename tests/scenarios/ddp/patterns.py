"""DDP against one process, for patterns of use that differ by rank and by step."""

import contextlib
import copy
import functools
import random
from typing import NamedTuple

import pytest
import torch
import torch._dynamo  # Each rank would import it anew.
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from safe_modules.ddp import allow_unused_parameters
from safe_modules.fixes._repro.ranks import random_tensor
from safe_modules.fixes.ddp.repro.torch import Detector
from scenarios import patched, stock

WIDTH, EXPERTS = 8, 5
TABLE, AUX = EXPERTS, EXPERTS + 1


class Setup(NamedTuple):
    seed: int = 0
    checkpointing: str | None = None
    micro_batches: int = 1
    bucket_views: bool = False
    comm_hook: str | None = None
    scaler: bool = False
    sparse: bool = False
    norm: bool = False
    modules: int = 1
    subgroup: bool = False
    keep_zeros: bool = False
    drop_in: bool = False


class Prediction:
    def __init__(self, main, aux):
        self.main, self.aux = main, aux


class Mean(torch.autograd.Function):
    """Communicates in both passes, as SyncBatchNorm does, which needs a GPU."""

    @staticmethod
    def forward(ctx, value):
        dist.all_reduce(value := value / dist.get_world_size())
        return value

    @staticmethod
    def backward(ctx, gradient):
        return Mean.forward(ctx, gradient)


class Routed(nn.Module):
    """Each share of the batch takes its own experts, before and after a norm over the whole batch."""

    def __init__(self, setup):
        super().__init__()
        self.setup = setup
        self.stem, self.main, self.aux = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(EXPERTS))
        self.table = nn.Embedding(4, WIDTH, sparse=setup.sparse)

    def call(self, function, x):
        if self.setup.checkpointing is None:
            return function(x)
        return checkpoint(function, x, use_reentrant=self.setup.checkpointing == "reentrant")

    def route(self, x, experts):
        def through_all(x):
            for expert in experts:
                x = x + self.call(self.experts[expert], x).tanh()
            return 1.0 * x

        return self.call(through_all, x)

    def forward(self, shares, routes, across_ranks):
        shares = [self.route(self.stem(x), [e for e in r if e < 2]) for x, r in zip(shares, routes, strict=True)]
        if self.setup.norm:
            mean = torch.cat(shares).mean(0)
            mean = Mean.apply(mean) if across_ranks else mean
            shares = [x - mean for x in shares]
        shares = [self.route(x, [e for e in r if 2 <= e < EXPERTS]) for x, r in zip(shares, routes, strict=True)]
        ids = torch.tensor([1, 2], device=shares[0].device)
        shares = [x + self.table(ids).tanh() if TABLE in r else x for x, r in zip(shares, routes, strict=True)]
        return Prediction([self.main(x) for x in shares], [self.aux(x) for x in shares])


def _route(setup, step, *where):
    """A third of the steps use everything, and in a third all ranks skip alike."""
    kind = random.Random(str((setup.seed, step))).choice(["all", "alike", "own"])
    chooser = random.Random(str((setup.seed, step, where if kind == "own" else ())))
    return [part for part in range(EXPERTS + 2) if kind == "all" or chooser.random() < 0.5]


def _wrap(net, setup, group):
    bucket_cap = 25 if setup.comm_hook == "powersgd" else 0.0003  # Stock PowerSGD hangs on gloo with several buckets.
    options = {"bucket_cap_mb": bucket_cap, "gradient_as_bucket_view": setup.bucket_views}
    model = DistributedDataParallel(net, process_group=group, **options)
    if setup.comm_hook == "allreduce":
        model.register_comm_hook(group, default_hooks.allreduce_hook)
    elif setup.comm_hook == "powersgd":  # Still exact, as it never finds a matrix worth compressing.
        state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2, min_compression_rate=100)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return allow_unused_parameters(model) if setup.drop_in else model


def _train(device, setup, shares, ranks, group, parallel):
    torch.manual_seed(0)
    nets = nn.ModuleList(
        Routed(setup if parallel else setup._replace(checkpointing=None)) for _ in range(setup.modules)
    )
    models = [_wrap(net, setup, group) if parallel else net for net in nets.to(device)]
    optimizer = torch.optim.SGD(nets.parameters(), lr=0.02)
    scaler = torch.amp.GradScaler(device, enabled=setup.scaler)
    history = []
    for step in range(9):
        nets.zero_grad(set_to_none=not setup.keep_zeros)
        for micro in range(setup.micro_batches):
            with contextlib.ExitStack() as contexts:
                xs, loss = [random_tensor(2, WIDTH, seed=100 * step + 10 * micro + s, device=device) for s in shares], 0
                for number, model in enumerate(models):
                    if parallel and micro < setup.micro_batches - 1:
                        contexts.enter_context(model.no_sync())
                    routes = [_route(setup, step, micro, number, share) for share in shares]
                    prediction = model(xs, routes, parallel)
                    xs = prediction.main
                    loss += sum(aux.square().mean() for aux, r in zip(prediction.aux, routes, strict=True) if AUX in r)
                loss += sum(x.square().mean() for x in xs)
                scaler.scale(loss if parallel else loss / ranks).backward()
        scaler.step(optimizer)
        scaler.update()
        history.append([None if p.grad is None else p.grad.to_dense().clone() for p in nets.parameters()])
    return history


def _equals_one_process(device, setups):
    for setup in setups:
        members = list(range(setup.subgroup, dist.get_world_size()))
        group = dist.new_group(members) if setup.subgroup else None
        if dist.get_rank() in members:
            got = _train(device, setup, [dist.get_rank()], len(members), group, parallel=True)
            expected = _train(device, setup, members, len(members), None, parallel=False)
            torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5, msg=lambda text, s=setup: f"{s}: {text}")


def _compiled(device, where):
    plain = Detector().to(device)
    net, compile = copy.deepcopy(plain), functools.partial(torch.compile, backend="aot_eager")
    model = DistributedDataParallel(compile(net)) if where == "inside" else compile(DistributedDataParallel(net))
    plain.load_state_dict(net.state_dict())
    for step, objects in enumerate([(True, True), (False, True), (False, False), (True, False), (True, True)]):
        nn.ModuleList([plain, net]).zero_grad()
        batches = [random_tensor(4, 6, seed=2 * step + rank, device=device) for rank in range(2)]
        model(batches[dist.get_rank()], objects[dist.get_rank()]).backward()
        (sum(map(plain, batches, objects)) / 2).backward()
        torch.testing.assert_close([p.grad for p in net.parameters()], [p.grad for p in plain.parameters()])


SETUPS = {
    "experts": Setup(),
    "reentrant checkpoints": Setup(checkpointing="reentrant"),
    "other checkpoints": Setup(checkpointing="non-reentrant"),
    "no_sync": Setup(micro_batches=3),
    "bucket views": Setup(bucket_views=True, keep_zeros=True),
    "comm hook": Setup(comm_hook="allreduce"),
    "PowerSGD": Setup(comm_hook="powersgd"),
    "GradScaler": Setup(scaler=True),
    "sparse": Setup(sparse=True),
    "synchronised norm": Setup(norm=True),
    "three modules": Setup(modules=3),
    "subgroup": Setup(subgroup=True),
}
RANDOM_SETUPS = st.builds(
    Setup,
    seed=st.integers(0, 10_000),
    checkpointing=st.sampled_from([None, "reentrant", "non-reentrant"]),
    micro_batches=st.integers(1, 2),
    bucket_views=st.booleans(),
    comm_hook=st.sampled_from([None, "allreduce"]),
    norm=st.booleans(),
    modules=st.integers(1, 2),
    keep_zeros=st.booleans(),
    scaler=st.booleans(),
    sparse=st.booleans(),
    subgroup=st.just(False),
    drop_in=st.just(False),
)


class TestDdpPatterns:
    @pytest.mark.parametrize("name", SETUPS)
    def test_equals_one_process(self, device, name):
        patched(_equals_one_process, 3, device, [SETUPS[name]._replace(seed=seed) for seed in range(3)])

    @pytest.mark.parametrize("where", ["inside", "outside"])
    def test_compiled(self, device, where):
        patched(_compiled, 2, device, where)

    def test_one_rank(self, device):
        patched(_equals_one_process, 1, device, [Setup(), Setup(sparse=device == "cpu", micro_batches=2)])

    @pytest.mark.parametrize("run", [stock, patched], ids=["alone", "with patch_all"])
    def test_drop_in(self, device, run):
        run(_equals_one_process, 2, device, [Setup(drop_in=True), Setup(drop_in=True, norm=True, modules=2)])

    def test_random_patterns(self, device):
        setups = []
        settings(max_examples=40)(given(RANDOM_SETUPS)(lambda setup: setups.append(setup)))()
        if device != "cpu":  # NCCL takes no sparse tensors.
            setups = [setup._replace(sparse=False) for setup in setups]
        patched(_equals_one_process, 2, device, setups)
