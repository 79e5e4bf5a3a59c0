from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo  # Each rank would import it anew.
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel

from safe_modules.fixes._repro import Outcome, Warnings, fault_named
from safe_modules.fixes._repro.ranks import on_ranks, random_tensor, whole
from safe_modules.testing import RankFailure

UNEVEN_WIDTH = "same reduction dim|Sharding propagation failed"
TOKENS = torch.randint(32, (2, 2, 5), generator=torch.Generator().manual_seed(0))


def gradients(model: nn.Module) -> dict[str, Tensor]:
    return {f"gradient of {name}": whole(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def compare(run: Callable[..., dict[str, Tensor]], device: str, known_error: str | None, *args: Any) -> Outcome:
    """`run(device, sharded, *args)` returns named tensors."""
    expected = on_ranks(run, 1, device, False, *args)[0]
    try:
        results = on_ranks(run, 2, device, True, *args)
    except RankFailure as failure:
        return fault_named(known_error, failure)
    if missing := sorted(expected.keys() - results[0].keys()):
        return Outcome(False, f"{missing[0]} is missing")
    gap, name = max((_gap([got[name] for got in results], tensor), name) for name, tensor in expected.items())
    return Outcome(gap < 1e-4, f"largest gap to one process: {gap:.1e}, in {name}")


def _gap(by_rank: list[Tensor], expected: Tensor) -> float:
    """Some releases of transformers and peft keep each rank's chunk as a plain tensor."""
    for dim in (dim for dim, width in enumerate(expected.shape) if by_rank[0].shape[dim] != width):
        by_rank = [torch.cat(by_rank, dim)]
    return max(float((got - expected).abs().max().nan_to_num(1e9)) for got in by_rank)


WIDTH = 12


class Attention(nn.Module):
    def __init__(self, heads: int, kv_heads: int, head_norms: bool) -> None:
        super().__init__()
        self.head_dim = 8
        self.q_proj = nn.Linear(WIDTH, heads * self.head_dim)
        self.k_proj = nn.Linear(WIDTH, kv_heads * self.head_dim)
        self.v_proj = nn.Linear(WIDTH, kv_heads * self.head_dim)
        self.o_proj = nn.Linear(heads * self.head_dim, WIDTH)
        self.q_norm = nn.RMSNorm(self.head_dim) if head_norms else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        shape = (*x.shape[:-1], -1, self.head_dim)
        q, k, v = (project(x).view(shape).transpose(1, 2) for project in (self.q_proj, self.k_proj, self.v_proj))
        attended = F.scaled_dot_product_attention(self.q_norm(q), k, v, is_causal=True, enable_gqa=True)
        return self.o_proj(attended.transpose(1, 2).flatten(2))


def run_block(
    device: str,
    sharded: bool,
    kv_heads: int = 2,
    mlp_width: int = 10,
    head_norms: bool = False,
    clip: bool = False,
    optimizer: Callable[..., torch.optim.Optimizer] | None = None,
) -> dict[str, Tensor]:
    torch.manual_seed(0)
    layers = nn.LayerNorm(WIDTH), Attention(4, kv_heads, head_norms), nn.Linear(WIDTH, mlp_width)
    block = nn.Sequential(*layers, nn.Tanh(), nn.Linear(mlp_width, WIDTH)).to(device)
    if sharded:
        plan: dict[str, parallel.ParallelStyle] = {name: parallel.ColwiseParallel() for name in ("1.[qkv]_proj", "2")}
        plan |= {name: parallel.RowwiseParallel() for name in ("1.o_proj", "4")}
        parallel.parallelize_module(block, init_device_mesh(device, (dist.get_world_size(),)), plan)
    output = block(random_tensor(2, 5, WIDTH, seed=0, device=device))
    output.square().sum().backward()
    if clip:
        nn.utils.clip_grad_norm_(block.parameters(), 0.5)
    seen = {"the output": output.detach().cpu().clone(), **gradients(block)}
    if optimizer is not None:
        stepper = optimizer(block.parameters())
        stepper.step()
        stepper.step()
        seen |= {name: whole(parameter) for name, parameter in block.named_parameters()}
    return seen


def parallelize_heads(device: str) -> Outcome:
    """Attention with one key head on two ranks computes what one process does."""
    return compare(functools.partial(run_block, kv_heads=1), device, "is invalid for input of size")


def parallelize_norm_gradients(device: str) -> Outcome:
    """A per-head norm's gradient on two ranks equals that of one process."""
    return compare(functools.partial(run_block, head_norms=True), device, None)


def rowwise_uneven_width(device: str) -> Outcome:
    """An MLP of odd width on two ranks computes what one process does."""
    return compare(functools.partial(run_block, mlp_width=11), device, UNEVEN_WIDTH)


def clip_mixed_gradients(device: str) -> Outcome:
    """Clipping sharded projections together with an unsharded norm gives the gradients of one process."""
    return compare(functools.partial(run_block, clip=True), device, "mixed torch.Tensor and DTensor")


SGD = functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9, foreach=True)  # A GPU's default.


def foreach_mixed_parameters(device: str) -> Outcome:
    """A foreach step of sharded projections together with an unsharded norm gives the weights of one process."""
    return compare(functools.partial(run_block, optimizer=SGD), device, "mixed torch.Tensor and DTensor")


class FusedAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv_proj, self.o_proj = nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(-1, (-1, 4)).transpose(1, 2) for part in self.qkv_proj(x).chunk(3, -1))
        return self.o_proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


@torch.no_grad()
def _run(device: str) -> tuple[float, bool]:
    torch.manual_seed(0)
    model, x, warnings = FusedAttention().to(device), random_tensor(2, 5, 16, seed=0, device=device), Warnings()
    expected = model(x)
    plan = {"qkv_proj": parallel.ColwiseParallel(), "o_proj": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, init_device_mesh(device, (dist.get_world_size(),)), plan)
    return float((model(x) - expected).abs().max()), "qkv_proj" in warnings.text


def parallelize_fused_layer(device: str) -> Outcome:
    """A fused query/key/value layer under ColwiseParallel gives one process's output, or is named in a warning."""
    gap, is_named = on_ranks(_run, 2, device)[0]
    return Outcome(gap < 1e-4 or is_named, f"off by {gap:.1e} from one process; named in a warning: {is_named}")


def run(
    device: str, sharded: bool, by_hand: Callable[[Any, Any], None] | None = None, heads: int = 4
) -> dict[str, Tensor]:
    """`by_hand(attention, mesh)` is what the script does to each attention after sharding it."""
    from transformers import T5Config, T5ForConditionalGeneration  # The other repros here need only torch.

    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "d_model": 12, "d_kv": 6, "d_ff": 10, "num_layers": 2, "num_heads": heads}
    model = T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0)).to(device).eval()
    if sharded:
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        for attention in [module for module in model.modules() if hasattr(module, "compute_bias")]:
            plan = {"[qkv]": parallel.ColwiseParallel(), "o": parallel.RowwiseParallel()}
            parallel.parallelize_module(attention, mesh, plan)
            if by_hand is not None:
                by_hand(attention, mesh)
    for batch in TOKENS.to(device):
        (output := model(batch, labels=batch)).loss.backward()
    generated = model.generate(
        batch, max_new_tokens=3, min_new_tokens=3, output_logits=True, return_dict_in_generate=True
    )
    return {
        "logits": output.logits.detach().cpu(),
        "generation": torch.stack(generated.logits).cpu(),
        **gradients(model),
    }


def parallelize_position_bias(device: str) -> Outcome:
    """T5, with its attention's projections sharded, has the logits and gradients of one process."""
    # "The size of tensor a must match", or in transformers 4 "is invalid for input of size".
    return compare(run, device, " size")
