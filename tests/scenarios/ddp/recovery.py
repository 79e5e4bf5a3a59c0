"""DDP when backward is not one quiet pass: it raises, it comes twice, or it sends and receives."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from safe_modules.ddp import allow_unused_parameters
from safe_modules.ddp._overlap import Overlap
from safe_modules.fixes._repro import Warnings
from safe_modules.fixes._repro.ranks import random_tensor
from scenarios import fired, patched, stock

LAYERS = 4


def _out_of_memory(gradient):
    raise torch.OutOfMemoryError("out of memory")


class Stack(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(*(nn.Linear(4, 4) for _ in range(LAYERS)))

    def forward(self, x, fails_after=None):
        for number, layer in enumerate(self):
            x = layer(x).tanh()
            if number == fails_after:
                x.register_hook(_out_of_memory)
        return x.square().mean()


def _batch(device, step, rank):
    return random_tensor(3, 4, seed=10 * step + rank, device=device)


def _skipping_a_batch(device, layers, options):
    """In steps 3 and 4, backward fails on each rank at the output of its entry of `layers`."""
    net, is_parallel = Stack().to(device), dist.get_world_size() > 1
    model = DistributedDataParallel(net, bucket_cap_mb=1e-5, **options) if is_parallel else net
    optimizer = torch.optim.AdamW(net.parameters(), 0.01)
    ranks = [dist.get_rank()] if is_parallel else range(len(layers))
    for step in range(7):
        optimizer.zero_grad()
        with contextlib.suppress(torch.OutOfMemoryError):
            for rank in ranks:
                (model(_batch(device, step, rank), layers[rank] if step in (3, 4) else None) / len(ranks)).backward()
            optimizer.step()
    return nn.utils.parameters_to_vector(net.parameters()).detach().cpu()


def _cannot_go_on(device, why):
    model = DistributedDataParallel(Stack().to(device), gradient_as_bucket_view=why == "gradient_as_bucket_view")
    if why == "comm hook":
        model.register_comm_hook(None, allreduce_hook)
    for _ in range(3):
        model(_batch(device, 0, 0)).backward()
    if why == "did not meet it" and dist.get_rank() == 1:
        return model(_batch(device, 0, 0)).backward()
    with pytest.raises(torch.OutOfMemoryError):
        model(_batch(device, 0, 0), 1).backward()
    with pytest.raises(RuntimeError, match=f"interrupted the last backward: .*{why}"):
        model(_batch(device, 0, 0))


def _twice(device, how, then):
    warnings, model = Warnings(), DistributedDataParallel(Stack().to(device))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        optimizer.zero_grad()
        x = _batch(device, step, dist.get_rank())
        first = model(x)
        second = model(x + 1) if how == "two forwards" else first.exp()
        first.backward(retain_graph=how == "one graph")
        averaged = [parameter.grad.clone() for parameter in model.parameters()]
        second.backward()
        if then == "the averaged ones":
            for parameter, gradient in zip(model.parameters(), averaged, strict=True):
                parameter.grad = gradient
        if then == "a closure":
            optimizer.step(lambda: optimizer.zero_grad() or model(x).backward())  # noqa: B023
            continue
        if then == "a step by hand":
            with torch.no_grad():
                model.module[0].weight -= model.module[0].weight.grad
            continue
        if then == "zero_grad":
            optimizer.zero_grad(set_to_none=step % 2)
        elif then == "another micro-batch":
            model(x).backward()
        optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).tolist(), warnings.text


class _Swap(torch.autograd.Function):
    """Sends and receives in both directions, as ring attention does."""

    @staticmethod
    def forward(ctx, x, issued):
        ctx.issued, peer, received = issued, 1 - dist.get_rank(), torch.empty_like(x)
        calls = [lambda: dist.send(x.contiguous(), peer), lambda: dist.recv(received, peer)]
        for call in reversed(calls) if peer else calls:
            call()
        issued.append("swap")
        return received

    @staticmethod
    def backward(ctx, gradient):
        return _Swap.forward(ctx, gradient, ctx.issued), None


class Ring(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.optional, self.issued = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False), []

    def forward(self, x, skips):
        x = _Swap.apply(self.first(x), self.issued)
        return (x if skips else self.optional(x)).sum()


def _order_across_groups(device):
    net, group, issued = Stack().to(device), dist.new_group(), []

    def communicate(gradient):
        dist.all_reduce(torch.zeros(1, device=device), group=group)
        issued.append("other group")

    model = DistributedDataParallel(net, bucket_cap_mb=1e-5)
    model.register_comm_hook(None, lambda _, bucket: issued.append("DDP") or allreduce_hook(None, bucket))
    net[0].register_forward_hook(lambda _, inputs, output: output.register_hook(communicate) and None)
    for step in range(4):
        if (step, dist.get_rank()) == (3, 1):
            net[2].forward = torch.clone
        model(_batch(device, step, 0)).backward()
    return issued


def _order_of_operations(device, drop_in):
    net, with_messages = Ring().to(device), Overlap._counted_by_backends
    Overlap._counted_by_backends = lambda it: with_messages(it) - 2 * net.issued.count("swap")  # As NCCL counts.
    model = DistributedDataParallel(net, bucket_cap_mb=1e-5)
    model = allow_unused_parameters(model) if drop_in else model
    model.register_comm_hook(None, lambda _, bucket: net.issued.append("all_reduce") or allreduce_hook(None, bucket))
    for step in range(4):
        model.zero_grad()
        model(torch.ones(2, 4, device=device), step == 3 and dist.get_rank() == 1).backward()
    return net.issued


def _retried_alone(device):
    """Rank 0 fails before its first gradient, which stock survives."""
    model = DistributedDataParallel(Stack().to(device))
    for step in range(4):
        if step == 3 and dist.get_rank() == 0:
            with pytest.raises(torch.OutOfMemoryError):
                model(_batch(device, 9, 0), LAYERS - 1).backward()
        model(_batch(device, step, dist.get_rank())).backward()
    return model.module[0].weight.grad.tolist(), fired()


def _armed_by_hand(device):
    """Returns the last gradient, and whether the reducer had had the last layer's before the first layer's came."""
    retired, model = (DistributedDataParallel(Stack().to(device)) for _ in range(2))
    del retired.reducer
    model(_batch(device, 0, 0)).backward()
    stamps = []
    model.module[0].weight.register_hook(lambda _: stamps.append(model.reducer.get_backward_stats()[-1]))
    for step in range(3):
        loss = model.module(_batch(device, step, dist.get_rank()))
        model.reducer.prepare_for_backward([])
        before = model.reducer.get_backward_stats()[-1]
        loss.backward()
    return model.module[0].weight.grad.tolist(), stamps[-1] != before


def _freed_by_a_hook(device):
    model, gradients = DistributedDataParallel(Stack().to(device)), []
    weight = model.module[1].weight
    accumulator = torch.autograd.graph.get_gradient_edge(weight).node
    accumulator.register_hook(lambda *_: setattr(weight, "grad", None))
    for step in range(2):
        model(_batch(device, step, dist.get_rank())).backward()
        gradients.append(None if weight.grad is None else weight.grad.tolist())
    return gradients


def _fails_in_the_first_step(device, failing_ranks):
    model = DistributedDataParallel(Stack().to(device))
    if dist.get_rank() not in failing_ranks:
        return model(_batch(device, 0, 0)).backward()
    with pytest.raises(torch.OutOfMemoryError):
        model(_batch(device, 0, 0), 1).backward()
    model.zero_grad()
    try:
        model(_batch(device, 1, 0)).backward()
    except RuntimeError as error:
        return str(error)
    return model.module[0].weight.grad.cpu()


def _gradient_of_the_second_batch(device):
    (net := Stack().to(device))(_batch(device, 1, 0)).backward()
    return net[0].weight.grad.cpu()


def _regularised_apart(device):
    warnings, model = Warnings(), DistributedDataParallel(Stack().to(device))
    optimizer, penalties = torch.optim.SGD(model.parameters(), 0.1), []
    model.module.register_forward_hook(lambda net, *_: penalties.append(net[0].weight.square().sum()))
    for step in range(3):
        optimizer.zero_grad()
        model(_batch(device, step, dist.get_rank())).backward(retain_graph=True)
        penalties.pop().backward()
        optimizer.step()
    return warnings.text


class TestDdpRecovery:
    def test_a_hook_may_free_a_gradient_that_the_reducer_has_seen(self, device):
        assert patched(_freed_by_a_hook, 2, device) == stock(_freed_by_a_hook, 2, device)

    def test_an_error_that_one_rank_catches_in_a_held_step_is_named(self, device):
        assert "did not meet it" in patched(_fails_in_the_first_step, 2, device, [0])[0]

    def test_one_that_all_catch_there_is_skipped(self, device):
        (expected,) = stock(_gradient_of_the_second_batch, 1, device)
        for gradient in patched(_fails_in_the_first_step, 2, device, [0, 1]):
            torch.testing.assert_close(gradient, expected)

    def test_a_second_backward_that_is_the_same_on_all_ranks_is_not_named(self, device):
        assert patched(_regularised_apart, 2, device) == ["", ""]

    def test_a_reducer_that_is_armed_outside_any_forward_is_left_to_stock(self, device):
        assert patched(_armed_by_hand, 3, device) == stock(_armed_by_hand, 3, device)

    @pytest.mark.parametrize("layers", [(1, 1), (0, 2), (2, 0, 1), (3, 3)], ids=str)
    @pytest.mark.parametrize("options", [{}, {"gradient_as_bucket_view": True}], ids=["plain", "bucket view"])
    def test_a_batch_whose_backward_fails_on_every_rank_is_skipped(self, device, layers, options):
        expected = stock(_skipping_a_batch, 1, device, layers, options)[0]
        for weights in patched(_skipping_a_batch, len(layers), device, layers, options):
            torch.testing.assert_close(weights, expected)

    @pytest.mark.parametrize("why", ["did not meet it", "comm hook", "gradient_as_bucket_view"])
    def test_an_error_that_cannot_be_recovered_from_is_named(self, device, why):
        patched(_cannot_go_on, 2, device, why)

    def test_one_rank_may_try_again_before_its_first_gradient(self, device):
        assert patched(_retried_alone, 2, device) == stock(_retried_alone, 2, device)

    @pytest.mark.parametrize("how", ["one graph", "two forwards"])
    @pytest.mark.parametrize(
        "then", ["a step", "a step by hand", "zero_grad", "another micro-batch", "the averaged ones", "a closure"]
    )
    def test_a_second_backward_is_named_if_its_gradients_are_used(self, device, how, then):
        (weights, said), (expected, _) = (run(_twice, 2, device, how, then)[0] for run in (patched, stock))
        assert weights == expected
        assert said.count("a second backward") == then.startswith("a step")

    def test_collectives_on_another_group_keep_one_order_with_the_buckets(self, device):
        first, second = patched(_order_across_groups, 2, device)
        assert first == second

    @pytest.mark.parametrize(("run", "drop_in"), [(patched, False), (stock, True)])
    def test_sends_and_receives_keep_one_order_with_the_buckets(self, device, run, drop_in):
        first, second = run(_order_of_operations, 2, device, drop_in)
        assert first == second
