"""FSDP2 when layers are skipped, and optimizers that sharding has left behind."""

import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import Replicate, distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import safe_modules
from safe_modules.fixes._repro import Warnings
from safe_modules.fixes.fsdp.repro.torch import Job, loss_of, shard, shard_towers, train, two_layers
from safe_modules.testing import RankFailure
from scenarios import fired, patched, require_hybrid_fsdp2, stock


def _routes(world_size):
    chance = random.Random(0)
    return [chance.choices(["", "a", "b", "c", "ab", "cba"], k=world_size) for _ in range(12)]


def _errors(device, jobs):
    pairs = [(train(device, job, True), train(device, job, False)) for job in jobs]
    return [float((got - expected).norm() / expected.norm()) for got, expected in pairs]


def _updates(device, jobs):
    return [train(device, job, True).tolist() for job in jobs], fired()


def _with_rank_0_unpatched(device, job):
    warnings = Warnings()
    if dist.get_rank():
        safe_modules.patch_all()
    return train(device, job, True), warnings.text


def _accumulate_with_fsdp2s_own_zeros(device):
    model = shard_towers(device, Job([], bf16=True))
    model.set_reduce_scatter_unused_params(True)
    for is_last in (False, True):
        model.set_requires_gradient_sync(is_last)
        model(0, 0, "a").backward()
    return [bool(model.towers[letter].weight.grad.full_tensor().any()) for letter in "ab"]


def _take_an_input_gradient_in_one_replica(device):
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("copy", "shard"))
    model = fully_shard(two_layers(device), mesh=mesh)
    for step in range(2):
        loss_of(model, step, device).backward()
        if mesh.get_local_rank("copy") == 0:
            x = torch.ones(1, 8, device=device, requires_grad=True)
            torch.autograd.grad(model(x).sum(), x)
    return [each.grad.to_local().tolist() for each in model.parameters()], fired()


def _take_an_input_gradient_on_one_rank(device, how):
    model = fully_shard(two_layers(device), mesh=init_device_mesh(device, (2,)), reshard_after_forward=False)
    for step in range(2):
        loss_of(model, step, device).backward()
        model.unshard()
        if dist.get_rank() == 0:
            x = torch.ones(1, 8, device=device, requires_grad=True)
            torch.autograd.grad(model(x).sum(), x) if how == "grad" else model(x).sum().backward(inputs=[x])
        model.reshard()
    return [each.grad.to_local().tolist() for each in model.parameters()]


def _streams_of_the_flags(device):
    """For each all-reduce of flags: its group, its stream, and whether that had just waited for the current one."""
    mesh, handle = init_device_mesh(device, (2, 2), mesh_dim_names=("copy", "shard")), getattr(torch, device)
    model, seen, waits, all_reduce = fully_shard(two_layers(device), mesh=mesh), [], [], dist.all_reduce
    loss, context = loss_of(model, 0, device), model._get_fsdp_state()._comm_ctx
    current, set_stream, entered = handle.current_stream(), handle.stream, []

    class Stream(handle.Stream):
        def wait_stream(self, other):
            waits.append((self, other))
            super().wait_stream(other)

    context.reduce_scatter_stream, context.all_reduce_stream = Stream(), Stream()
    handle.stream = lambda stream: entered.append(stream) or set_stream(stream)

    def watched(tensor, op=dist.ReduceOp.SUM, group=None, **options):
        if tensor.dtype == torch.uint8:
            name = next(name for name, each in vars(context).items() if each is entered[-1])
            seen.append((group is mesh.get_group("copy"), name, waits[-1:] == [(entered[-1], current)]))
        return all_reduce(tensor, op, group, **options)

    dist.all_reduce = watched
    loss.backward()
    return seen


def _convert_by_swapping(device):
    torch.__future__.set_swap_module_params_on_conversion(True)
    mesh, tied = init_device_mesh(device, (2,)), two_layers(device)
    tied[2].weight = tied[0].weight
    fully_shard(tied[2], mesh=mesh)
    converted = distribute_module(nn.Linear(4, 4).to(device), mesh, lambda name, module, mesh: module.bfloat16())
    return tied[0].bfloat16().weight.dtype, converted.weight.dtype


def _shard_by(how, model, device):
    mesh = init_device_mesh(device, (2,))
    if how == "fsdp2":
        return fully_shard(model, mesh=mesh)
    if how == "tensor parallelism":
        styles = {name: ColwiseParallel(output_layouts=Replicate()) for name in "02"}
        return parallelize_module(model, mesh, styles)
    return shard(model, use_orig_params=how == "fsdp1 with the original parameters")


def _step_early_optimizer(device, how):
    model = two_layers(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loss_of(_shard_by(how, model, device), 0, device).backward()
    optimizer.step()
    return fired()


def _train_partly_sharded(device, rebuild):
    model, warnings = two_layers(device), Warnings()
    optimizer = early = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    _shard_by("fsdp2", model[0], device)
    if rebuild:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for step in range(2):
        loss_of(model, step, device).backward()
        optimizer.step()
    return warnings.text, len(early.param_groups)


def _step_before_any_backward(device):
    model = nn.Linear(4, 4).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    _shard_by("fsdp2", model, device)
    optimizer.step()
    return fired()


class TestFsdp2Branches:
    @pytest.mark.parametrize(("world_size", "replicas"), [(2, 1), (3, 1), (4, 2), (2, 2)])
    def test_ranks_on_different_branches(self, device, world_size, replicas):
        if replicas > 1:
            require_hybrid_fsdp2(device)
        job = Job(_routes(world_size), replicas=replicas)
        jobs = [job, job._replace(accumulation=3), job._replace(units=("stem", "head"))]
        for *exact, rounded in patched(_errors, world_size, device, [*jobs, job._replace(accumulation=3, bf16=True)]):
            assert max(exact) < 1e-5 and rounded < 2e-2, (exact, rounded)

    @pytest.mark.parametrize("world_size", [2, 4])
    def test_micro_batches_on_different_branches_that_wait_for_the_all_reduce(self, device, world_size):
        require_hybrid_fsdp2(device)
        job = Job(_routes(world_size), 3, replicas=2, scatters_each_batch=True)
        alike = job._replace(routes=[[route] * world_size for route in ("a", "b", "c", "abc", "", "a")])
        jobs = [job, alike, alike._replace(units=("towers.b",)), job._replace(bf16=True)]
        for *exact, rounded in patched(_errors, world_size, device, jobs):
            assert max(exact) < 1e-5 and rounded < 2e-2, (exact, rounded)

    def test_micro_batches_that_use_the_same_parameters_keep_their_bits(self, device):
        require_hybrid_fsdp2(device)
        job = Job([["ca"] * 4] * 6, 3, replicas=2, scatters_each_batch=True)
        one_skips_a_unit = job._replace(routes=[[route] * 4 for route in ("ab", "a", "ab")], units=("towers.b",))
        jobs = [job, one_skips_a_unit]
        assert patched(_updates, 4, device, jobs) == stock(_updates, 4, device, jobs)

    @pytest.mark.parametrize("units", [(), ("towers.b",)], ids=["in the root", "a unit of its own"])
    def test_a_layer_that_only_the_last_micro_batch_uses(self, device, units):
        job = Job([("a", "a"), ("ab", "ab"), ("ab", "ab"), ("a", "a")], 2, bf16=True, units=units)
        assert patched(_errors, 2, device, [job])[0][0] < 2e-2

    @pytest.mark.skipif(not hasattr(FSDPModule, "set_reduce_scatter_unused_params"), reason="this torch has none")
    def test_fsdp2s_own_zeros_get_the_reduce_dtype(self, device):
        assert patched(_accumulate_with_fsdp2s_own_zeros, 2, device)[0] == [True, False]

    def test_fsdp2_runs_that_were_right_keep_their_bits(self, device):
        """On three ranks, where a sum's rounding depends on its place in the buffer."""
        jobs = [Job([[route] * 3] * 4, 2, bf16) for route in ("cab", "ca") for bf16 in (False, True)]
        jobs.append(Job([[route] * 3 for route in ("a", "b", "", "abc")], units=("stem",)))
        assert patched(_updates, 3, device, jobs) == stock(_updates, 3, device, jobs)

    def test_one_replica_may_take_an_input_gradient(self, device):
        require_hybrid_fsdp2(device)
        job = _take_an_input_gradient_in_one_replica, 4, device
        assert patched(*job) == stock(*job)

    @pytest.mark.parametrize("how", ["grad", "backward"])
    def test_so_may_one_rank_while_the_weights_are_gathered(self, device, how):
        job = _take_an_input_gradient_on_one_rank, 2, device, how
        assert patched(*job) == stock(*job)

    def test_each_groups_flags_go_on_its_own_stream_after_a_wait(self, device):
        require_hybrid_fsdp2(device)
        expected = [(False, "reduce_scatter_stream", True), (True, "all_reduce_stream", True)]
        assert patched(_streams_of_the_flags, 4, device)[0] == expected

    def test_a_rank_without_the_fix_turns_it_off_for_all(self, device):
        job = Job([("abc", "abc")] * 2)
        (update, _), (_, warnings) = stock(_with_rank_0_unpatched, 2, device, job)
        assert torch.equal(update, stock(train, 2, device, job, True)[0]) and "not on in rank 0" in warnings


class TestOptimizerBeforeSharding:
    @pytest.mark.parametrize("how", ["fsdp1", "fsdp2", "tensor parallelism"])
    def test_one_that_trains_nothing_is_refused_on_every_rank(self, device, how):
        with pytest.raises(RankFailure) as failure:
            patched(_step_early_optimizer, 2, device, how)
        assert ["trains nothing" in error for error in failure.value.errors.values()] == [True, True]

    def test_fsdp1_can_keep_its_parameters(self, device):
        assert patched(_step_early_optimizer, 2, device, "fsdp1 with the original parameters") == [{}, {}]

    def test_one_that_trains_a_part_gets_one_warning(self, device):
        warnings, _ = patched(_train_partly_sharded, 2, device, False)[0]
        assert warnings.count("has 2 parameters that sharding has replaced") == 1

    def test_one_that_is_built_again_is_no_fault(self, device):
        assert patched(_train_partly_sharded, 2, device, True)[0][0].count("optimizer-before-sharding") == 0

    def test_nor_is_a_step_with_no_gradient_anywhere(self, device):
        assert patched(_step_before_any_backward, 2, device) == [{}, {}]

    def test_replaced_parameters_can_still_be_swapped(self, device):
        assert patched(_convert_by_swapping, 2, device)[0] == (torch.bfloat16, torch.bfloat16)
