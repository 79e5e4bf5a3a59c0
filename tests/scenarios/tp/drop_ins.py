"""`TensorParallelAttention`, `align_heads` and clipping, against plain modules."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from transformers import AutoModelForCausalLM

from safe_modules.fixes._repro.ranks import random_tensor, whole
from safe_modules.nn import HeadSplitError, KVCache, TensorParallelAttention, align_heads
from scenarios import fired, patched, stock
from scenarios.tp.families import TOKENS, largest_gap, observe, tiny_config

SPLITS = [(4, 2, 2), (8, 2, 4), (9, 3, 2), (2, 1, 3)]


def _model(device, family, heads, kv_heads, **overrides):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(tiny_config(family, heads, kv_heads, **overrides)).to(device).eval()


def _replaces_attention(device, family, heads, kv_heads):
    model = _model(device, family, heads, kv_heads, attention_bias=True)
    expected = observe(copy.deepcopy(model), device)
    for layer in model.model.layers:
        layer.self_attn = TensorParallelAttention.from_attention(layer.self_attn)
    return largest_gap(observe(model, device), expected)


def _by_formula(weights, x, mask, heads, kv_heads):
    """Rotary grouped-query attention, written with complex numbers."""
    q, k, v = (
        F.linear(x, weights[f"{p}_proj.weight"], weights[f"{p}_proj.bias"]).unflatten(-1, (-1, 4)) for p in "qkv"
    )
    angles = torch.arange(x.shape[1])[:, None, None] * torch.tensor([1.0, 0.1])
    q, k = (torch.complex(*t.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles).to(x.device) for t in (q, k))
    k, v = (t.repeat_interleave(heads // kv_heads, 2) for t in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k.conj()).real / 2
    attended = torch.einsum("bhij,bjhd->bihd", scores.masked_fill(~mask, -1e9).softmax(-1), v)
    return F.linear(attended.flatten(2), weights["o_proj.weight"])


def _fresh(device, heads, kv_heads, weights):
    torch.manual_seed(dist.get_rank())
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    layer = TensorParallelAttention(10, heads, kv_heads, 4, group=mesh, bias=True, rope_theta=100.0, device=device)
    if weights is not None:
        layer.load_state_dict(weights)
    full = {name: tensor.to(device) for name, tensor in weights.items()} if weights else layer.full_state_dict()
    assert full["k_proj.weight"].shape == (kv_heads * 4, 10)

    x = random_tensor(2, 6, 10, seed=0, device=device).requires_grad_()
    causal = torch.ones(6, 6, dtype=torch.bool, device=device).tril()
    padding = torch.tensor([[1] * 6, [1, 0, 1, 1, 0, 1]], device=device)
    per_head = (random_tensor(2, heads, 6, 6, seed=1, device=device) > 0) | torch.eye(
        6, dtype=torch.bool, device=device
    )
    masks = [(None, causal), (padding, causal & padding.bool()[:, None, None]), (per_head, per_head)]
    for given, meant in [*masks, (torch.where(per_head, 0.0, -1e9), per_head)]:
        outputs = layer(x, attention_mask=given)[0], _by_formula(full, x, meant, heads, kv_heads)
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(*(torch.autograd.grad(output.square().sum(), x) for output in outputs))
    with torch.no_grad():
        cache = KVCache()
        pieces = [layer(piece, cache=cache)[0] for piece in x.split([2, 2, 1, 1], dim=1)]
        torch.testing.assert_close(torch.cat(pieces, 1), _by_formula(full, x, causal, heads, kv_heads))
    return {name: tensor.cpu() for name, tensor in layer.full_state_dict().items()}


def _refusals(device):
    with pytest.raises(HeadSplitError, match="would: 1, 3"):
        TensorParallelAttention(18, 9, 3, uneven="error")
    with pytest.raises(HeadSplitError, match="attn_logit_softcapping"):
        TensorParallelAttention.from_attention(_model(device, "gemma2", 4, 2).model.layers[0].self_attn)
    without_rotation = _model(device, "smollm3", 4, 2, no_rope_layers=[0, 0])
    with pytest.raises(HeadSplitError, match="something other"):
        TensorParallelAttention.from_attention(without_rotation.model.layers[0].self_attn)
    with pytest.raises(HeadSplitError, match="not sharded"):
        align_heads(without_rotation)
    with pytest.raises(HeadSplitError, match="no module with all of"):
        align_heads(nn.Linear(2, 2))
    layer, x = TensorParallelAttention(8, 2, device=device), torch.zeros(3, 3, 8, device=device)
    with pytest.raises(TypeError, match="kv_cache="):
        layer(x, kv_cache=KVCache())
    with pytest.raises(ValueError, match="additive"):
        layer(x, attention_mask=torch.full((3, 3), -1e9, device=device).triu(1))


class _OwnAttention(nn.Module):
    def __init__(self, theta):
        super().__init__()
        self.head_dim, self.rope_theta = 4, theta
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(10, width) for width in (12, 4, 4))
        self.o_proj = nn.Linear(12, 10, bias=False)

    def forward(self, x):
        causal = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()
        return _by_formula(dict(self.named_parameters()), x, causal, 3, 1)


def _own_attentions(device):
    torch.manual_seed(0)
    with pytest.raises(HeadSplitError, match="something other"):
        TensorParallelAttention.from_attention(_OwnAttention(None).to(device))
    originals = [_OwnAttention(100.0).to(device) for _ in range(2)]
    first, second = map(TensorParallelAttention.from_attention, originals)
    x, cache = random_tensor(2, 5, 10, seed=0, device=device), KVCache()
    with torch.no_grad():
        pieces = [second(first(piece, cache=cache)[0], cache=cache)[0] for piece in x.split([3, 1, 1], dim=1)]
        torch.testing.assert_close(torch.cat(pieces, 1), nn.Sequential(*originals)(x))


class _SumInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(gradient := gradient.contiguous().clone())
        return gradient


class _Chunk(nn.Module):
    """A column- or row-parallel layer as people write them."""

    def __init__(self, linear, dim):
        super().__init__()
        self.dim = dim
        self.weight = nn.Parameter(linear.weight.detach().chunk(dist.get_world_size(), dim)[dist.get_rank()].clone())

    def forward(self, x):
        if self.dim == 0:
            return F.linear(_SumInBackward.apply(x), self.weight)
        output = F.linear(x, self.weight)
        dist.all_reduce(output.detach())
        return output


def _sharded_by_hand(device, heads, kv_heads):
    model = _model(device, "qwen3", heads, kv_heads, head_dim=12)
    expected = observe(copy.deepcopy(model), device)
    for number, layer in enumerate(model.model.layers):
        for name, dim in {"q_proj": 0, "k_proj": 0, "v_proj": 0, "o_proj": 1}.items():
            setattr(layer.self_attn, name, _Chunk(getattr(layer.self_attn, name), dim))
            key = f"model.layers.{number}.self_attn.{name}.weight"
            expected[key] = expected[key].chunk(dist.get_world_size(), dim)[dist.get_rank()]
    assert align_heads(align_heads(model, dist.group.WORLD)) is model
    model(TOKENS[0].to(device))
    return largest_gap(observe(copy.deepcopy(model), device), expected)


def _clipping(device):
    mesh = init_device_mesh(device, (2,))

    def parameters(sharded):
        values = [random_tensor(5, 3, seed=seed, device=device) for seed in range(3)]
        values = [distribute_tensor(v, mesh, [Shard(0)]) if n in sharded else v for n, v in enumerate(values)]
        for value in (made := list(map(nn.Parameter, values))):
            value.grad = value.detach().clone()
        return made

    for sharded in ([], [0, 1, 2]):
        torch.nn.utils.clip_grad_norm_(parameters(sharded), 1.0)
    if torch.__version__ >= "2.8":  # 2.7 neither warns of it nor compiles a clip.
        with pytest.warns(UserWarning, match="empty generator"):
            torch.nn.utils.clip_grad_norm_((p for p in ()), 1.0)
        torch.compile(lambda p: torch.nn.utils.clip_grad_norm_(p, 1.0), backend="eager", fullgraph=True)(parameters([]))
    assert not fired()
    for norm_type in (1, 2, "inf"):
        mixed, plain = parameters([1]), parameters([])
        torch.testing.assert_close(*(nn.utils.clip_grad_norm_(iter(p), 1.0, norm_type) for p in (mixed, plain)))
        torch.testing.assert_close([whole(p.grad) for p in mixed], [whole(p.grad) for p in plain])
    mixed[0].grad *= 1 + dist.get_rank()
    with pytest.raises(RuntimeError, match="differ between ranks"):
        nn.utils.clip_grad_norm_(mixed, 1.0)
    mixed[0].grad.fill_(torch.nan)
    with pytest.raises(RuntimeError, match="non-finite"):
        nn.utils.clip_grad_norm_(mixed, 1.0, error_if_nonfinite=True)


class TestTensorParallelDropIns:
    @pytest.mark.parametrize(
        ("family", "split"), [*(("qwen3", split) for split in SPLITS), ("cohere", SPLITS[2])], ids=str
    )
    def test_attention_replaces_a_models_own(self, device, family, split):
        for gap, where in stock(_replaces_attention, split[2], device, family, *split[:2]):
            assert gap < 1e-4, where

    def test_fresh_attention_with_masks_and_a_cache_at_any_rank_count(self, device):
        weights = None
        for ranks in (2, 1, 4, 7):
            weights = stock(_fresh, ranks, device, 6, 3, weights)[0]

    def test_layers_with_their_own_rotation_share_a_cache(self, device):
        stock(_own_attentions, 2, device)

    def test_what_cannot_be_exact_is_refused(self, device):
        stock(_refusals, 2, device)

    @pytest.mark.parametrize(("heads", "kv_heads", "ranks"), SPLITS)
    def test_align_heads(self, device, heads, kv_heads, ranks):
        for gap, where in stock(_sharded_by_hand, ranks, device, heads, kv_heads):
            assert gap < 1e-4, where

    def test_clipping(self, device):
        patched(_clipping, 2, device)
