"""The gradients that all ranks share, in scripts that sum them by hand and in unusual loops that do not."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, parallel
from transformers import AutoModelForCausalLM

from safe_modules.fixes._repro import Warnings
from safe_modules.fixes._repro.ranks import random_tensor, whole
from safe_modules.fixes.tp.repro.torch import TOKENS, Attention
from safe_modules.fixes.tp.repro.transformers import EXPERTS, save_tiny_model
from scenarios import fired, patched, stock


def _attention(device, **options):
    """On two ranks, and on four with FSDP2 as well. Returns the tensor-parallel group too."""
    torch.manual_seed(0)
    model, ranks = Attention(4, 2, head_norms=True).to(device), dist.get_world_size()
    if ranks == 1:
        return model, None
    mesh = init_device_mesh(device, (ranks // 2, 2), mesh_dim_names=("dp", "tp"))
    plan = {"[qkv]_proj": parallel.ColwiseParallel(), "o_proj": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, mesh["tp"], plan)
    return fully_shard(model, mesh=mesh["dp"], **options) if ranks > 2 else model, mesh["tp"].get_group()


def _backward(model, seed, device):
    (model(random_tensor(2, 5, 12, seed=seed, device=device)).square().mean() * 20).backward()


def _in_place(weight, group):
    gradient = weight.grad.to_local() if isinstance(weight.grad, DTensor) else weight.grad
    dist.all_reduce(gradient.div_(3), group=group)


def _moved_out(weight, group):
    summed, weight.grad = weight.grad.clone(), None
    dist.all_reduce(summed, group=group)
    weight.grad = summed


def _in_a_rescaled_buffer(weight, group):
    dist.all_reduce(flat := torch.cat([weight.new_ones(5), weight.grad / 3, weight.new_ones(2)]), group=group)
    weight.grad.copy_(flat[5:-2])


def _gathered(weight, group):
    dist.all_gather(parts := [torch.empty_like(weight) for _ in range(2)], weight.grad, group=group)
    weight.grad = sum(parts)


def _summed_by_hand(device, add_up, update="step"):
    model, group = _attention(device)
    weight = model.q_norm.weight
    other = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    optimizer = None if update == "by hand" else torch.optim.SGD([weight], lr=0.5)
    if update == "step hook":
        optimizer.register_step_pre_hook(lambda *_: add_up(weight, group))
    for step in range(5):
        for micro_batch in range(2):
            _backward(model, 2 * step + micro_batch, device)
        other.step()
        if update != "step hook":
            add_up(weight, group)
        if dist.get_rank() == 0 and not isinstance(weight, DTensor):
            nn.utils.get_total_norm([weight.grad])  # Only to log it.
        if optimizer is None:
            weight.detach().sub_(weight.grad / 2)
        else:
            optimizer.step()
        model.zero_grad()
    return whole(weight).tolist(), fired()


def _gathered_by_hand(device, habit):
    """By a collective that our look-out for all-reduces does not see."""
    (first, group), (second, _) = _attention(device), _attention(device)
    model = copy.deepcopy(nn.Sequential(first, second)) if habit == "on a copy" else nn.Sequential(first, second)
    norms = [layer.q_norm.weight for layer in model]
    optimizer = torch.optim.SGD(norms[:: -1 if habit == "in another order" and dist.get_rank() else 1], lr=0.5)
    scaler = torch.amp.GradScaler(device, init_scale=4, enabled=habit == "after unscaling")
    if habit == "after a trial step":
        _backward(model, 9, device)
        optimizer.param_groups[0]["lr"] = 0
        optimizer.step()
        optimizer.param_groups[0]["lr"] = 0.5

    def closure():
        optimizer.zero_grad()
        scaler.scale(model(random_tensor(2, 5, 12, seed=0, device=device)).square().mean()).backward()
        scaler.unscale_(optimizer)
        for weight in norms:
            _gathered(weight, group)
            weight.grad *= 1 + 1e-6 * dist.get_rank() * (habit == "to rounding")

    for _ in range(5):
        optimizer.step(closure) if habit == "in a closure" else (closure(), scaler.step(optimizer), scaler.update())
    return [weight.tolist() for weight in norms]


def _each_gathering(device, habits):
    return {habit: _gathered_by_hand(device, habit) for habit in habits}


def _offloaded(device, offloads):
    model, _ = _attention(device, **{"offload_policy": CPUOffloadPolicy(pin_memory=False)} if offloads else {})
    optimizer = torch.optim.SGD([model.q_norm.weight], lr=0.1)
    _backward(model, 0, device)
    optimizer.step()
    return model.q_norm.weight.to_local().cpu().detach()


def _each_way(device, ways):
    return [_summed_by_hand(device, *way) for way in ways]


def _clip_in_two_calls(weight):
    nn.utils.clip_grads_with_norm_([weight], 0.05, nn.utils.get_total_norm([weight.grad]))


def _not_summed(device, habit):
    model, _ = _attention(device)
    weight = model.q_norm.weight
    optimizer = torch.optim.SGD([weight], lr=0.1)
    if habit == "compiled whole":
        model.compile(backend="aot_eager", fullgraph=True)
    if habit == "in backward":
        weight.register_post_accumulate_grad_hook(lambda _: optimizer.step() or optimizer.zero_grad())
    for step in range(3):
        if habit == "closure":
            optimizer.step(lambda step=step: optimizer.zero_grad() or _backward(model, step, device))
            continue
        for micro_batch in range(2):
            _backward(model, 2 * step + micro_batch, device)
            if habit == "clips each micro-batch":
                nn.utils.clip_grad_norm_([weight], 0.05)
        if habit == "clips by accelerate":
            Accelerator(cpu=device == "cpu").clip_grad_norm_(model.parameters(), 0.05)
        if habit == "clips in two calls":
            _clip_in_two_calls(weight)
        optimizer.step()
        if habit != "never zeroes":
            optimizer.zero_grad(set_to_none=habit != "keeps zeros")
    if habit != "compiled whole" or torch.__version__ >= "2.8":  # 2.7's dynamo keeps weak references of its own.
        model.to(device)  # It swaps a DTensor's contents, which a weak reference to that would forbid.
    return whole(weight)


def _each_habit(device, habits):
    return {habit: _not_summed(device, habit) for habit in habits}


def _overflows_on_one_rank(device):
    model, _ = _attention(device)
    optimizer, scaler = torch.optim.SGD([model.q_norm.weight], lr=0.1), torch.amp.GradScaler(device, init_scale=4)
    scaler.scale(model(random_tensor(2, 5, 12, seed=0, device=device)).sum()).backward()
    model.q_norm.weight.grad /= dist.get_rank()
    scaler.step(optimizer)
    scaler.update()
    return scaler.get_scale()


def _with_a_compiled_step(device):
    (model, _), warnings = _attention(device), Warnings()
    optimizer = torch.optim.SGD([model.q_norm.weight], lr=0.1)
    for step in range(2):
        optimizer.zero_grad()
        _backward(model, step, device)
        torch.compile(optimizer.step, backend="eager")()
    return model.q_norm.weight.grad.tolist(), warnings.text


def _sum_in_backward(tensor):
    def summed(gradient):
        dist.all_reduce(gradient := gradient.contiguous().clone())
        return gradient

    (tensor := tensor.view_as(tensor)).register_hook(summed)
    return tensor


def _experts_summed_by_hand(device, folder, where):
    model = AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto")
    layer = model.model.layers[0]
    if where == "in the block":
        layer.mlp.register_forward_pre_hook(lambda _, args: _sum_in_backward(args[0]))
    else:
        layer.post_attention_layernorm.register_forward_hook(lambda _, args, output: _sum_in_backward(output))
    trained = [layer.mlp.gate.weight, layer.post_attention_layernorm.weight]
    optimizer = torch.optim.SGD(trained, 0.1)
    for batch in TOKENS.to(device):
        model.zero_grad()
        model(batch, labels=batch).loss.backward()
        dist.all_reduce(trained[0].grad)
        if dist.get_rank() == 0:
            nn.utils.clip_grad_norm_(layer.mlp.experts.parameters(), torch.inf)  # Only to log the norm.
        optimizer.step()
    return [each.tolist() for each in trained]


class TestOwnSums:
    def test_a_norms_gradient_that_the_loop_sums_keeps_its_bits(self, device):
        ways = [(each,) for each in (_in_place, _moved_out, _in_a_rescaled_buffer, _gathered)]
        assert patched(_each_way, 2, device, ways) == stock(_each_way, 2, device, ways)

    def test_so_does_one_that_it_sums_on_fsdps_shards(self, device):
        assert patched(_summed_by_hand, 4, device, _in_place) == stock(_summed_by_hand, 4, device, _in_place)

    def test_so_does_one_that_it_sums_by_any_other_collective(self, device):
        habits = [
            "in a closure",
            "on a copy",
            "after unscaling",
            "in another order",
            "after a trial step",
            "to rounding",
        ]
        assert patched(_each_gathering, 2, device, habits) == stock(_each_gathering, 2, device, habits)

    def test_a_gradient_that_fsdp_has_offloaded_is_summed(self, device):
        torch.testing.assert_close(*(patched(_offloaded, 4, device, offloads) for offloads in (True, False)))

    def test_a_sum_that_follows_ours_counts_once(self, device):
        ways = [(each, update) for each in (_in_place, _in_a_rescaled_buffer) for update in ("step hook", "by hand")]
        for got, expected in zip(patched(_each_way, 2, device, ways), stock(_each_way, 2, device, ways), strict=True):
            torch.testing.assert_close(*(torch.tensor([weight for weight, _ in each]) for each in (got, expected)))

    @pytest.mark.parametrize("world_size", [2, 4])
    def test_loops_that_do_not_sum_it_equal_one_process(self, device, world_size):
        habits = ["plain", "keeps zeros", "never zeroes", "clips each micro-batch", "closure"]
        habits += (
            ["in backward", "compiled whole", "clips by accelerate", "clips in two calls"] if world_size == 2 else []
        )
        expected = stock(_each_habit, 1, device, habits)
        torch.testing.assert_close(patched(_each_habit, world_size, device, habits), expected * world_size)

    def test_an_overflow_in_one_ranks_part_skips_the_step_on_all(self, device):
        assert patched(_overflows_on_one_rank, 2, device) == [2, 2]

    def test_after_a_step_that_was_not_seen_it_is_summed_in_backward(self, device):
        (first, warnings), (second, _) = patched(_with_a_compiled_step, 2, device)
        assert first == second and "copies now differ" in warnings

    @pytest.mark.skipif(not transformers.__version__.startswith("4."), reason="transformers 5 has no gather style")
    @pytest.mark.parametrize("where", ["in the block", "before the block"])
    def test_experts_gradients_that_the_script_sums_keep_their_bits(self, device, tmp_path, where):
        save_tiny_model(tmp_path, "ernie4_5_moe", tie_word_embeddings=False, **EXPERTS)
        job = _experts_summed_by_hand, 2, device, tmp_path, where
        assert patched(*job) == stock(*job)
