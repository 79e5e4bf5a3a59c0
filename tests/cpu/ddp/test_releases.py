"""What only some releases of torch have, or only some of DDP's instances."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from safe_modules._runtime.ranks import uses_nccl
from safe_modules.fixes._repro.branching import Towers
from safe_modules.testing import run_ranks
from scenarios import fired, patched, stock


def _finalize_by_hand(device, in_a_hook):
    model = DistributedDataParallel(Towers(), bucket_cap_mb=0.0001)
    model.require_manual_backward_finalization = True
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(5):
        early = torch.zeros((), requires_grad=True)
        hooked = early + 0  # Its backward runs last, when every bucket is ready.
        loss = model(step, dist.get_rank(), "abc") + hooked
        is_hooked = in_a_hook and not model.should_finalize_after_backward
        if is_hooked:
            early.register_hook(lambda _: model.finalize_backward())
        loss.backward()
        if not is_hooked:
            model.finalize_backward()
        optimizer.step()
        optimizer.zero_grad()
    return [each.tolist() for each in model.parameters()], fired()


@pytest.mark.skipif(not hasattr(DistributedDataParallel, "finalize_backward"), reason="it came with torch 2.15")
@pytest.mark.parametrize("in_a_hook", [False, True])
def test_a_backward_that_is_finalized_by_hand_is_unchanged(in_a_hook):
    expected = stock(_finalize_by_hand, 2, "cpu", in_a_hook)
    assert patched(_finalize_by_hand, 2, "cpu", in_a_hook) == expected and expected[0] == expected[1]


def _with_every_all_reduce_delayed(device):
    layer = torch.nn.Linear(2, 2)
    delayed = {"delay_all_reduce_named_params": list(layer.named_parameters()), "param_to_hook_all_reduce": layer.bias}
    try:
        DistributedDataParallel(layer, **delayed)(torch.ones(1, 2)).sum().backward()
    except (AttributeError, ValueError) as error:  # Some releases cannot run it themselves.
        return str(error)
    return layer.weight.grad.tolist()


def test_a_module_with_no_reducer_ends_as_it_does_unpatched():
    assert patched(_with_every_all_reduce_delayed, 2, "cpu") == stock(_with_every_all_reduce_delayed, 2, "cpu")


def _is_taken_for_nccl(name):
    dist.Backend.register_backend(
        name, lambda store, rank, size, _: dist.ProcessGroupGloo(store, rank, size), devices="cpu"
    )
    return uses_nccl(dist.new_group(backend=name))


@pytest.mark.parametrize(("name", "expected"), [("nccl3", True), ("nccl-other", True), ("relay", False)])
def test_nccls_variants_are_known_by_their_names(name, expected):
    """Such as nccl2 and nccl-lazy, which need a GPU."""
    assert run_ranks(_is_taken_for_nccl, 1, name) == [expected]
