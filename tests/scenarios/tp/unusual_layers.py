"""Tensor parallelism through `patch_all()` on quantized, fused and T5 layers, and on transformers 4's experts."""

import functools

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, parallel
from transformers import AutoModelForCausalLM

from safe_modules.fixes._repro import Warnings
from safe_modules.fixes._repro.ranks import whole
from safe_modules.fixes.tp.repro import torch as torch_repros
from safe_modules.fixes.tp.repro import transformers as tp_repros
from safe_modules.fixes.tp.repro.torch import TOKENS, run_block
from safe_modules.fixes.tp.repro.transformers import save_tiny_model
from safe_modules.nn import HeadSplitError, full_state_dict
from safe_modules.testing import RankFailure
from scenarios import fired, patched, stock
from scenarios.tp.families import largest_gap

IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")
NEEDS_TRANSFORMERS_5 = pytest.mark.skipif(IS_TRANSFORMERS_4, reason="transformers 4 cannot shard these on a CPU")


def _divide_counts(attention, mesh):
    attention.n_heads //= mesh.size()
    attention.inner_dim //= mesh.size()


def _shard_the_table(attention, mesh):
    _divide_counts(attention, mesh)
    if attention.has_relative_attention_bias:
        parallel.parallelize_module(attention.relative_attention_bias, mesh, parallel.ColwiseParallel())


def _slice_in_a_hook(attention, mesh):
    def with_own_bias(attention, args, kwargs):
        bias = attention.compute_bias(args[0].shape[1], args[0].shape[1])
        return args, kwargs | {"position_bias": bias.chunk(mesh.size(), 1)[mesh.get_local_rank()]}

    _shard_the_table(attention, mesh) if attention.is_decoder else _divide_counts(attention, mesh)
    if attention.has_relative_attention_bias and not attention.is_decoder:
        attention.register_forward_pre_hook(with_own_bias, with_kwargs=True)


def _t5_by_hand(device, by_hand):
    return {name: t.tolist() for name, t in torch_repros.run(device, True, by_hand).items()}, fired()


def _fused_layers_named(device):
    def named(layers, *styles, last=parallel.RowwiseParallel):
        warnings, block = Warnings(), nn.ModuleDict({name: nn.Linear(*sizes) for name, sizes in layers.items()})
        plan = dict(zip(layers, [*styles, last()], strict=True))
        parallel.parallelize_module(block.to(device), init_device_mesh(device, (2,)), plan)
        return [name for name in layers if f": {name} looks like" in warnings.text]

    sliced, gathered = parallel.ColwiseParallel(), parallel.ColwiseParallel(output_layouts=Replicate())
    assert named({"project_in": (4, 16), "project_out": (8, 4)}, sliced) == ["project_in"]
    assert named({"to_q": (4, 8), "to_kv": (4, 16), "to_out": (8, 4)}, sliced, sliced) == ["to_kv"]
    assert not named({"down": (8, 4), "lm_head": (4, 16)}, parallel.RowwiseParallel(), last=parallel.ColwiseParallel)
    assert not named({"enc_attn_proj": (4, 8), "out": (8, 4)}, sliced)
    assert not named({"up": (4, 16), "down": (16, 4)}, sliced)
    assert not named({"qkv": (4, 24), "out": (8, 4)}, gathered)
    assert not named({"query_key_value": (4, 24), "dense": (8, 4)}, sliced)


def _scales_of_layouts(device):
    layouts = [(width, style) for width in (8, 12, 16, 24, 32, 40) for style in ("colwise", "rowwise")]
    return [tp_repros.shard(device, *layout) for layout in layouts]


def _quantized_generation(device, folder, kind, granularity, *size):
    from torchao import quantization

    scheme = getattr(quantization, f"{kind}Config")(
        **{"granularity": getattr(quantization, granularity)(*size)} if granularity else {}
    )
    warnings, model = Warnings(), tp_repros.load_quantized(device, folder, scheme)
    values = model.model.layers[0].mlp.down_proj.weight.qdata
    assert values.untyped_storage().nbytes() == values.numel() == 24 * 20 // dist.get_world_size()
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    logits = torch.stack(model.generate(TOKENS[0].to(device), min_new_tokens=4, **options).logits).cpu()
    return logits, "own chunk" in warnings.text


def _saved_by_torchao(device, folder):
    if dist.get_world_size() == 1:
        return tp_repros.load_quantized(device, folder).save_pretrained(folder / "quantized")
    with pytest.raises(HeadSplitError, match="torchao has already quantized"):
        AutoModelForCausalLM.from_pretrained(folder / "quantized", tp_plan="auto")


def _clipped_and_trained(device, folder):
    is_sharded, tokens = dist.get_world_size() > 1, TOKENS.to(device)
    model = AutoModelForCausalLM.from_pretrained(folder, **{"tp_plan": "auto"} if is_sharded else {})
    model = model if is_sharded else model.to(device)
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.1), {}
    for step in range(2):
        optimizer.zero_grad()
        for batch in tokens:
            model(batch, labels=batch).loss.backward()
        seen[f"norm {step}"] = whole(nn.utils.clip_grad_norm_(model.parameters(), 0.5)).log()
        optimizer.step()
    return seen | {"logits": whole(model(tokens[0]).logits)}


def _compiled_experts(device, folder):
    plain, model = (AutoModelForCausalLM.from_pretrained(folder, **options) for options in ({}, {"tp_plan": "auto"}))
    if IS_TRANSFORMERS_4:
        with pytest.raises(ValueError, match="holds its shards as plain tensors"):
            full_state_dict(model)
    model.model.layers[0].compile(backend="eager")
    tokens = TOKENS[0].to(device)
    torch.testing.assert_close(whole(model(tokens).logits), whole(plain.to(device)(tokens).logits), atol=1e-4, rtol=0)


def _stepped_in_two_dtypes(device):
    sharded = parallel.parallelize_module(nn.Linear(2, 2), init_device_mesh(device, (2,)), parallel.ColwiseParallel())
    parameters = [sharded.weight, nn.Parameter(torch.ones(2, dtype=torch.float64, device=device))]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    torch.optim.SGD(parameters, 0.5, foreach=True).step()
    return parameters[1].tolist(), fired()


def _stepped(device, optimizer, is_sharded):
    return run_block(device, is_sharded, optimizer=optimizer)


class TestUnusualLayers:
    @pytest.mark.parametrize("by_hand", [None, _divide_counts, _shard_the_table])
    def test_t5(self, device, by_hand):
        expected = stock(torch_repros.run, 1, device, False)[0]
        for got in patched(torch_repros.run, 2, device, True, by_hand):
            gap, where = largest_gap(got, expected)
            assert gap < 1e-4, where

    @pytest.mark.parametrize("by_hand", [_shard_the_table, _slice_in_a_hook])
    def test_t5_that_the_script_has_sharded_fully_keeps_its_bits(self, device, by_hand):
        assert patched(_t5_by_hand, 2, device, by_hand) == stock(_t5_by_hand, 2, device, by_hand)

    def test_t5_with_heads_that_the_ranks_do_not_divide_is_refused(self, device):
        with pytest.raises(RankFailure, match=r"HeadSplitError.*would: 1, 3.*position bias"):
            patched(torch_repros.run, 2, device, True, None, 3)

    def test_fused_layers_are_named_and_others_are_not(self, device):
        patched(_fused_layers_named, 2, device)

    @NEEDS_TRANSFORMERS_5
    @pytest.mark.parametrize("ranks", [2, 3])
    def test_exactly_the_fp8_layouts_that_misplace_a_scale_are_refused(self, device, ranks):
        is_right = [all(layout) for layout in zip(*stock(_scales_of_layouts, ranks, device), strict=True)]
        assert set(is_right) == {True, False}
        for results in patched(_scales_of_layouts, ranks, device):
            assert [result is True for result in results] == is_right

    @NEEDS_TRANSFORMERS_5
    def test_the_refusal_of_fp8_blocks_lists_rank_counts_that_work(self, device):
        for results in patched(_scales_of_layouts, 3, device):
            refusals = [result for result in results if result is not True]
            assert refusals and all("rank counts that would not: 1" in refusal for refusal in refusals)

    @NEEDS_TRANSFORMERS_5
    @pytest.mark.parametrize(
        "scheme",
        [
            ("Int8WeightOnly", "PerGroup", 2),
            ("Int8WeightOnly", "PerRow"),
            ("Int8WeightOnly", "PerTensor"),
            ("Float8WeightOnly", None),
        ],
        ids=str,
    )
    def test_torchaos_weights_generate_as_in_one_process(self, device, tmp_path, scheme):
        save_tiny_model(tmp_path, num_attention_heads=3, num_key_value_heads=1)
        expected = stock(_quantized_generation, 1, device, tmp_path, *scheme)[0]
        torch.testing.assert_close(patched(_quantized_generation, 2, device, tmp_path, *scheme), [expected] * 2)

    @NEEDS_TRANSFORMERS_5
    def test_torchaos_scales_for_activations_get_a_warning(self, device, tmp_path):
        save_tiny_model(tmp_path)
        assert patched(_quantized_generation, 2, device, tmp_path, "Int8DynamicActivationInt8Weight", None)[0][1]

    @NEEDS_TRANSFORMERS_5
    def test_a_checkpoint_that_torchao_has_quantized_is_refused(self, device, tmp_path):
        save_tiny_model(tmp_path)
        stock(_saved_by_torchao, 1, device, tmp_path)
        patched(_saved_by_torchao, 2, device, tmp_path)

    @pytest.mark.parametrize("is_tied", [False, True])
    def test_experts_are_clipped_and_trained_as_in_one_process(self, device, tmp_path, is_tied):
        settings = tp_repros.EXPERTS | {"moe_layer_start_index": 1, "num_hidden_layers": 2}
        save_tiny_model(tmp_path, "ernie4_5_moe", tie_word_embeddings=is_tied, **settings)
        expected = stock(_clipped_and_trained, 1, device, tmp_path)[0]
        for got in patched(_clipped_and_trained, 2, device, tmp_path):
            gap, where = largest_gap(got, expected)
            assert gap < 1e-4, where

    @pytest.mark.parametrize(("kind", "kernel"), [("AdamW", "foreach"), ("AdamW", "fused"), ("RMSprop", "foreach")])
    def test_an_optimizer_steps_sharded_and_plain_parameters(self, device, kind, kernel):
        optimizer = functools.partial(getattr(torch.optim, kind), eps=1e-2, **{kernel: True})
        expected = stock(_stepped, 1, device, optimizer, False)[0]
        torch.testing.assert_close(patched(_stepped, 2, device, optimizer, True), [expected] * 2, atol=1e-4, rtol=0)

    def test_a_compiled_block_of_experts(self, device, tmp_path):
        save_tiny_model(tmp_path, "ernie4_5_moe", tie_word_embeddings=False, **tp_repros.EXPERTS)
        patched(_compiled_experts, 2, device, tmp_path)

    def test_parameters_that_torch_keeps_apart_need_no_repair(self, device):
        assert patched(_stepped_in_two_dtypes, 2, device)[0] == ([0.5, 0.5], {})
