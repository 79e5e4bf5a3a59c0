"""`TensorParallelAttention` through a whole script, with no `patch_all()`."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

from safe_modules.fixes._repro.ranks import random_tensor
from safe_modules.fixes.tp.repro.torch import gradients
from safe_modules.nn import HeadSplitError, KVCache, TensorParallelAttention, clip_grad_norm_, full_state_dict
from safe_modules.nn._tp import masks
from scenarios import stock
from scenarios.tp.families import largest_gap, tiny_config

TOKENS = torch.randint(3, 64, (2, 11), generator=torch.Generator().manual_seed(0))
PADDING = torch.tensor([[1] * 11, [0] * 3 + [1] * 8])
PACKED = torch.tensor([[0, 1, 2, 3, 4, 5, 6, 0, 1, 2, 3], [0, 1, 0, 1, 2, 3, 4, 5, 6, 7, 8]])
WINDOWS = {
    "mistral": {"sliding_window": 4},
    "qwen3": {"sliding_window": 4, "use_sliding_window": True, "layer_types": ["full_attention", "sliding_attention"]},
    "llama": {"sliding_window": 4},  # Which Llama ignores.
}


def _pair(device, family, implementation="sdpa", **overrides):
    """A model, and a copy that was converted under `implementation` while it was on the CPU."""
    torch.manual_seed(0)
    plain = AutoModelForCausalLM.from_config(tiny_config(family, 9, 3, **overrides)).eval()
    model, mesh = copy.deepcopy(plain), init_device_mesh(device, (dist.get_world_size(),))
    model.config._attn_implementation = implementation  # Its own setter wants the kernels installed.
    for layer in model.model.layers:
        layer.self_attn = TensorParallelAttention.from_attention(layer.self_attn, mesh)
    return plain.to(device), model.to(device)


def _observe(model, device, caches):
    tokens, padding, packed = TOKENS.to(device), PADDING.to(device), PACKED.to(device)
    seen = {
        "plain": model(tokens).logits,
        "padded": model(tokens, attention_mask=padding).logits * padding[..., None],
        "packed": model(tokens, position_ids=packed, use_cache=False).logits,
    }
    sum(logits.square().mean() for logits in seen.values()).backward()
    seen = {name: logits.detach().cpu() for name, logits in seen.items()} | gradients(model)
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    for cache in caches:
        output = model.generate(
            tokens, attention_mask=padding, cache_implementation=cache, disable_compile=True, **options
        )
        seen[f"generation with {cache}"] = torch.stack(output.logits).cpu()
    return seen


def _under_a_setting(device, family, implementation):
    masks.QUERIES_PER_BLOCK = 4
    plain, model = _pair(device, family, implementation, **WINDOWS[family])
    # transformers 4 sizes a static cache for all the heads, and 5 makes that cache's masks by Llama's unused window.
    caches = [None] if transformers.__version__.startswith("4.") or family == "llama" else [None, "static"]
    with torch.compiler.set_stance("force_eager"):  # transformers would compile flex attention's masks.
        return largest_gap(_observe(model, device, caches), _observe(plain, device, caches))


def _documents_by_their_ends(device):
    plain, model = _pair(device, "llama", "flash_attention_2")
    tokens, ends = TOKENS[:1].to(device), torch.tensor([0, 4, 11], dtype=torch.int32, device=device)
    got = model(tokens, cu_seq_lens_q=ends, cu_seq_lens_k=ends, max_length_q=7, max_length_k=7).logits
    expected = torch.cat([plain(part).logits for part in tokens.split([4, 7], dim=1)], dim=1)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
    with_a_jump, everything = torch.tensor([[*range(5), *range(20, 26)]], device=device), torch.ones_like(tokens)
    expected = plain(tokens, position_ids=with_a_jump, attention_mask=everything).logits
    torch.testing.assert_close(model(tokens, position_ids=with_a_jump).logits, expected, atol=1e-4, rtol=0)
    model.config._attn_implementation = "ring"
    with pytest.raises(HeadSplitError, match="now set to the attention 'ring'"):
        model(tokens)


def _own_masks(device):
    masks.QUERIES_PER_BLOCK = 4
    torch.manual_seed(0)
    layer, x = TensorParallelAttention(8, 6, 3, 4, device=device), random_tensor(2, 10, 8, seed=0, device=device)
    distance = (torch.arange(10)[:, None] - torch.arange(10)).to(device)

    def assert_means(given, meant):
        torch.testing.assert_close(layer(x, attention_mask=given)[0], layer(x, attention_mask=meant)[0])

    by_head = create_block_mask(lambda b, h, q, k: (q - k).abs() <= h, None, 6, 10, 10, device)
    assert_means(by_head, distance.abs()[None, None] <= torch.arange(6, device=device)[:, None, None])
    counts, columns = torch.ones(1, 1, 2, dtype=torch.int32), torch.tensor([[[[0, 1], [1, 0]]]], dtype=torch.int32)
    tiles = BlockMask.from_kv_blocks(counts.to(device), columns.to(device), BLOCK_SIZE=5)
    assert_means(tiles, torch.block_diag(*torch.ones(2, 5, 5)).bool().to(device)[None, None])
    layer(x[:, :9], cache=(cache := KVCache()))
    last, _ = layer(x[:, 9:], attention_mask=torch.ones(2, 1, device=device), cache=cache)
    torch.testing.assert_close(last, layer(x)[0][:, 9:])
    with pytest.raises(ValueError, match="must also cover those in the cache"):
        layer(x[:, :2], attention_mask=torch.ones(2, 2, device=device), cache=cache)
    layer.sliding_window, cache = 3, KVCache()
    assert_means(None, ((distance >= 0) & (distance < 3))[None, None])
    torch.testing.assert_close(
        torch.cat([layer(part, cache=cache)[0] for part in x.split([5, 4, 1], 1)], 1), layer(x)[0]
    )
    layer.is_causal = False
    assert_means(None, (distance.abs() < 3)[None, None])


class _KernelCalls(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.scaled_dot_product_attention:
            assert kwargs["attn_mask"] is None or not kwargs["enable_gqa"], "CUDA would take the math kernel"
        return function(*args, **kwargs or {})


def _bytes_kept_for_backward(device, tokens):
    masks.QUERIES_PER_BLOCK = 32
    layer, kept = TensorParallelAttention(8, 4, 1, 8, device=device), []
    padding = (torch.arange(tokens, device=device) >= 5)[None]
    with _KernelCalls(), torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        layer(torch.ones(1, tokens, 8, device=device), attention_mask=padding)
    storages = (getattr(tensor, "_local_tensor", tensor).untyped_storage() for tensor in kept)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _trained_and_saved(device, folder, make_optimizer):
    plain, model = _pair(device, "qwen3", tie_word_embeddings=True)
    norms = []
    for each, clip in ((plain, torch.nn.utils.clip_grad_norm_), (model, clip_grad_norm_)):
        optimizer = make_optimizer(each.train().parameters())
        for batch in TOKENS.to(device):
            optimizer.zero_grad()
            each(batch[None], labels=batch[None]).loss.backward()
            norms.append(float(clip(each.parameters(), 0.5)))
            optimizer.step()
    assert norms[2:] == pytest.approx(norms[:2], rel=1e-4)
    state = full_state_dict(model)
    assert state["lm_head.weight"] is state["model.embed_tokens.weight"]
    if dist.get_rank() == 0:
        model.save_pretrained(folder, state_dict=state)
        expected = {name: tensor.cpu() for name, tensor in plain.state_dict().items()}
        torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(folder).state_dict(), expected)


OPTIMIZERS = {
    "default": functools.partial(torch.optim.AdamW, eps=1e-4),
    "foreach": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, foreach=True),
    "fused": functools.partial(torch.optim.AdamW, eps=1e-4, fused=True),
}


class TestAttentionInAScript:
    @pytest.mark.parametrize(
        ("family", "implementation"),
        [
            *(("mistral", name) for name in ("eager", "sdpa", "flash_attention_2", "flex_attention")),
            *((family, "flash_attention_2") for family in ("qwen3", "llama")),
        ],
    )
    def test_windows_padding_and_packed_documents(self, device, family, implementation):
        for gap, where in stock(_under_a_setting, 2, device, family, implementation):
            assert gap < 1e-4, where

    def test_documents_that_are_given_by_their_ends(self, device):
        stock(_documents_by_their_ends, 2, device)

    def test_block_masks_and_windows_without_transformers(self, device):
        stock(_own_masks, 2, device)

    def test_memory_is_linear_in_a_padded_batchs_length(self, device):
        short, long = (stock(_bytes_kept_for_backward, 2, device, tokens)[0] for tokens in (128, 1024))
        assert long <= 8 * short

    @pytest.mark.parametrize("optimizer", OPTIMIZERS)
    def test_clipped_stepped_saved_and_loaded_in_one_process(self, device, tmp_path, optimizer):
        stock(_trained_and_saved, 2, device, tmp_path, OPTIMIZERS[optimizer])
