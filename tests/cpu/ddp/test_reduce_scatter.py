"""gloo's reduce-scatter with each op and by each way to it. On torch 2.7 and 2.8 it sums, whatever the op."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard

import safe_modules
from safe_modules._runtime import events
from safe_modules.fixes._repro.ranks import random_tensor
from safe_modules.fixes.ddp.gloo import SCATTER_OP
from safe_modules.testing import run_ranks
from scenarios import GLOO_ALWAYS_SUMS

RANKS = 3
ORACLES = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin, "product": torch.prod}


def _input(rank):
    return random_tensor(2 * RANKS, 4, seed=rank)


def _by_each_way(name):
    safe_modules.patch_all()
    op, mine = getattr(dist.ReduceOp, name.upper()), _input(dist.get_rank())
    plain, later, coalesced = torch.empty(3, 2, 4)
    dist.reduce_scatter_tensor(plain, mine, op)
    dist.reduce_scatter_tensor(later, mine, op, async_op=True).wait()
    with dist._coalescing_manager():
        dist.reduce_scatter_tensor(coalesced, mine, op)
    partial = DTensor.from_local(mine, init_device_mesh("cpu", (RANKS,)), [Partial(name)])
    results = [plain, later, coalesced, partial.redistribute(placements=[Shard(0)]).to_local() + 0]
    if not torch.__version__.startswith("2.7."):  # Its gloo takes no list.
        dist.reduce_scatter(from_a_list := torch.empty(2, 4), list(mine.chunk(RANKS)), op)
        results.append(from_a_list)
    assert mine.equal(_input(dist.get_rank()))
    return [each.tolist() for each in results], events.count(SCATTER_OP.id)


@pytest.mark.parametrize("name", ORACLES)
def test_each_rank_gets_its_chunk_of_the_reduction(name):
    expected = ORACLES[name](torch.stack([_input(rank) for rank in range(RANKS)]), 0).chunk(RANKS)
    for chunk, (results, repairs) in zip(expected, run_ranks(_by_each_way, RANKS, name), strict=True):
        for result in results:
            torch.testing.assert_close(torch.tensor(result), chunk)
        assert bool(repairs) == (GLOO_ALWAYS_SUMS and name != "sum")


def _with_the_fix_on_one_rank():
    if dist.get_rank() == 0:
        safe_modules.patch_all()
    dist.reduce_scatter_tensor(own := torch.empty(1), torch.tensor([1.0, 3.0]), dist.ReduceOp.AVG)
    return own.item()


def test_a_rank_without_the_fix_neither_hangs_nor_spoils_the_others():
    assert run_ranks(_with_the_fix_on_one_rank, 2)[0] == 1


def _with_a_factor():
    safe_modules.patch_all()
    dist.reduce_scatter_tensor(own := torch.empty(1), torch.tensor([1.0, 3.0]), dist._make_nccl_premul_sum(0.25))
    return own.item()


@pytest.mark.skipif(not GLOO_ALWAYS_SUMS, reason="this gloo refuses the op")
def test_a_sum_with_a_factor_as_fsdp2_makes_it_for_a_divisor_of_ones_own():
    assert run_ranks(_with_a_factor, 2) == [0.5, 1.5]


def _compiled_sum():
    safe_modules.patch_all()

    @torch.compile(backend="aot_eager", fullgraph=True)
    def scatter(x):
        return functional.reduce_scatter_tensor(x, "sum", 0, dist.group.WORLD) + 1

    return scatter(torch.arange(4.0)).tolist()


def test_compiled_code_has_no_break():
    assert run_ranks(_compiled_sum, 2) == [[1, 3], [5, 7]]
