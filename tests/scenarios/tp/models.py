"""Tensor parallelism through `patch_all()`, on transformers models."""

import functools
import os

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM

import safe_modules
from safe_modules.fixes._repro.ranks import whole
from safe_modules.fixes.tp.repro.peft import lora_gradients
from safe_modules.fixes.tp.repro.torch import gradients
from safe_modules.nn import HeadSplitError
from safe_modules.testing import RankFailure
from scenarios import fired, patched, recorded_collectives, stock
from scenarios.tp.families import FAMILIES, TOKENS, largest_gap, observe, save_tiny_model, tiny_config, verdict

IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")


def _parallelize(model, mesh):
    plan = {f"model.layers.*.{name}_proj": ColwiseParallel() for name in ("self_attn.[qkv]", "mlp.gate", "mlp.up")}
    plan |= {f"model.layers.*.{name}_proj": RowwiseParallel() for name in ("self_attn.o", "mlp.down")}
    return parallelize_module(model, mesh, plan)


class _OwnColwise(ColwiseParallel):
    pass


def _parallelize_one_by_one(model, mesh):
    for layer in model.model.layers:
        for name in ("q_proj", "o_proj", "k_proj", "v_proj"):
            parallelize_module(
                getattr(layer.self_attn, name), mesh, RowwiseParallel() if "o_" in name else _OwnColwise()
            )
    return model


def _load(device, folder, how="auto", **options):
    ranks = dist.get_world_size()
    if ranks > 1 and how == "one by one":
        model = AutoModelForCausalLM.from_pretrained(folder, **options).to(device)
        return _parallelize_one_by_one(model, init_device_mesh(device, (ranks,)))
    if ranks == 1 or how == "torch":
        model = AutoModelForCausalLM.from_pretrained(folder, **options).to(device)
        return model if ranks == 1 else _parallelize(model, init_device_mesh(device, (ranks,)))
    if how == "auto":
        return AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto", **options)
    plan = {f"model.layers.*.self_attn.{name}_proj": "unit_colwise" for name in how.removeprefix("unit ")}
    plan |= {"model.layers.*.self_attn.o_proj": "unit_rowwise"} if "q" in how else {}
    config = transformers.distributed.DistributedConfig(tp_size=ranks, tp_plan=plan)
    return AutoModelForCausalLM.from_pretrained(folder, distributed_config=config, **options)


def _train(model, batches):
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.1, momentum=0.9, foreach=False)
    seen = {}
    for step, batch in enumerate(batches):
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        seen[f"norm {step}"] = whole(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)).log()
        optimizer.step()
    return seen | {f"trained {name}": whole(parameter) for name, parameter in model.named_parameters()}


def _whole_life(device, folder, how="auto"):
    model = _load(device, folder, how)
    seen = observe(model, device) | _train(model, TOKENS.to(device))
    seen["generation after training"] = observe(model.eval(), device)["generation"]
    if how not in ("torch", "one by one"):
        model.save_pretrained(saved := os.path.join(folder, f"saved by {dist.get_world_size()}"))
        dist.barrier()
        seen |= {f"saved {name}": t for name, t in load_file(os.path.join(saved, "model.safetensors")).items()}
    return seen


def _checkpointed(device, folder, reentrant):
    model = _load(device, folder, attn_implementation="eager")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return _train(model, TOKENS.to(device))


def _lora(device, folder, how):
    model = _load(device, folder, how)
    model(TOKENS[0].to(device))  # The adapters arrive after the projections have been used.
    return lora_gradients(model, device) | {"generation": observe(model, device)["generation"]}


def _bfloat16(device, folder):
    model = _load(device, folder, torch_dtype=torch.bfloat16)
    output = model(TOKENS[0].to(device), labels=TOKENS[0].to(device))
    output.loss.backward()
    assert output.logits.dtype == torch.bfloat16
    return output.logits.detach().float().cpu(), torch.cat([g.flatten() for g in gradients(model).values()]).float()


def _with_fsdp(device, folder, how):
    if dist.get_world_size() == 1:
        return _train(_load(device, folder), TOKENS.to(device))
    if how == "auto" and not IS_TRANSFORMERS_4:
        model = AutoModelForCausalLM.from_pretrained(folder, distributed_config={"tp_size": 2, "fsdp_size": 2})
    else:
        mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp"))
        if how == "auto":
            model = AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto", device_mesh=mesh)
        else:
            model = _parallelize(AutoModelForCausalLM.from_pretrained(folder).to(device), mesh["tp"])
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh["dp"])
    return _train(model, TOKENS.to(device)[:, dist.get_rank() // 2, None])


def _static_cache(device, folder, how):
    model, prompt = _load(device, folder, how), TOKENS[0].to(device)
    options = {"cache_implementation": "static", "disable_compile": True, "max_new_tokens": 4, "do_sample": False}
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), **options).tolist()


def _compiled(device, folder):
    model, batch = _load(device, folder, "torch", use_cache=False), TOKENS[0].to(device)
    torch.compile(model, backend="aot_eager", fullgraph=True)(batch, labels=batch).loss.backward()
    return gradients(model)


def _exchanges(device, folder):
    model, batch = _load(device, folder), TOKENS[0].to(device)
    generate = functools.partial(model.generate, batch, attention_mask=torch.ones_like(batch), do_sample=False)
    counts = []
    for tokens in (0, 3, 6):
        with recorded_collectives() as names:
            generate(max_new_tokens=tokens) if tokens else model(batch, labels=batch).loss.backward()
        counts.append(sum("alltoall" in name for name in names))
    return counts


def _weights_changed_between_generations(device, folder):
    model, prompt = _load(device, folder), TOKENS[0, :, :1].to(device)
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    kept = model.generate(prompt, **options)
    model.model.layers[0].self_attn.v_proj.weight.data.mul_(2)
    return {
        "before": torch.stack(kept.logits).cpu(),
        "after": torch.stack(model.generate(prompt, **options).logits).cpu(),
    }


def _norm_weights(model):
    return [parameter for name, parameter in model.named_parameters() if "q_norm" in name or "k_norm" in name]


def _watched_norms(device, folder, how, hook):
    model = _load(device, folder, how)
    for weight in _norm_weights(model):
        getattr(weight, hook)(lambda _: None)
    return observe(model, device)


def _own_sums(device, folder, where):
    def summed(gradient):
        dist.all_reduce(gradient := gradient.clone())
        return gradient

    model = _load(device, folder, "torch")
    for weight in _norm_weights(model):
        if where == "before accumulation":
            weight.register_hook(summed)
        else:
            weight.register_post_accumulate_grad_hook(lambda weight: dist.all_reduce(weight.grad))
    for batch in TOKENS.to(device):
        model.zero_grad()
        model(batch, labels=batch).loss.backward()
    return [weight.grad.tolist() for weight in _norm_weights(model)], fired()


def _steered(device, folder):
    model = AutoModelForCausalLM.from_pretrained(folder).to(device)
    model.model.layers[0].self_attn.v_proj.register_forward_hook(lambda module, args, output: output * 2)
    if dist.get_world_size() > 1:
        _parallelize(model, init_device_mesh(device, (2,)))
    return observe(model, device)


def _healthy(device, folder, how):
    model, batch = _load(device, folder, how), TOKENS[0].to(device)
    with recorded_collectives() as names:
        model(batch, labels=batch).loss.backward()
    return {name: gradient.tolist() for name, gradient in gradients(model).items()}, names, fired()


def _refused(device, folder, how):
    os.environ["SAFE_MODULES_UNEVEN_HEADS"] = " Error"
    with pytest.raises(HeadSplitError, match=r"9 query heads and 3 key/value heads .* 2 ranks .*: 1, 3\)"):
        _load(device, folder, how)


def _one_rank_unpatched(device, folder):
    os.environ["SAFE_MODULES_AGREEMENT_TIMEOUT"] = "1"
    if dist.get_rank() == 0:
        safe_modules.patch_all()
    model = _load(device, folder, "torch")
    if dist.get_rank() == 0:
        model(TOKENS[0].to(device))


def assert_equals_one_process(function, ranks, device, *args):
    expected = stock(function, 1, device, *args)[0]
    for got in patched(function, ranks, device, *args):
        gap, where = largest_gap(got, expected)
        assert gap < 1e-4, where


LAYOUTS = {
    "more ranks than key heads": (4, 8, 2, "llama", {}),
    "uneven queries, tied": (2, 9, 3, "llama", {"tie_word_embeddings": True}),
    "uneven queries, biases": (4, 14, 2, "qwen2", {}),
    "more ranks than queries, norms": (3, 2, 1, "qwen3", {}),
    "odd widths": (3, 4, 2, "llama", {"intermediate_size": 23, "attention_bias": True, "mlp_bias": True}),
    "an empty chunk": (5, 4, 1, "llama", {}),
    "Llama-70B's heads": (16, 64, 8, "llama", {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}),
}


class TestTensorParallelModels:
    @pytest.fixture
    def model_folder(self, tmp_path):
        def save(heads, kv_heads, family="llama", **overrides):
            save_tiny_model(tiny_config(family, heads, kv_heads, **overrides), tmp_path)
            return str(tmp_path)

        return save

    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_tp_plan(self, device, model_folder, layout):
        ranks, heads, kv_heads, family, overrides = LAYOUTS[layout]
        assert_equals_one_process(_whole_life, ranks, device, model_folder(heads, kv_heads, family, **overrides))

    @pytest.mark.parametrize("layout", list(LAYOUTS)[1:-1])
    def test_parallelize_module(self, device, model_folder, layout):
        ranks, heads, kv_heads, family, overrides = LAYOUTS[layout]
        folder = model_folder(heads, kv_heads, family, **overrides)
        assert_equals_one_process(_whole_life, ranks, device, folder, "torch")

    @pytest.mark.skipif(IS_TRANSFORMERS_4, reason="transformers 4 has no unit styles")
    @pytest.mark.parametrize("projections", ["qkv", "kv"])
    @pytest.mark.parametrize(("heads", "kv_heads", "ranks"), [(6, 3, 2), (6, 2, 3), (12, 3, 4), (6, 1, 4)])
    def test_unit_styles(self, device, model_folder, heads, kv_heads, ranks, projections):
        assert_equals_one_process(
            _whole_life, ranks, device, model_folder(heads, kv_heads, "qwen3"), f"unit {projections}"
        )

    @pytest.mark.parametrize("family", FAMILIES)
    def test_family_is_as_the_manual_says(self, device, model_folder, family):
        assert patched(verdict, 2, device, model_folder(9, 3, family)) == [FAMILIES[family]] * 2

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_gradient_checkpointing(self, device, model_folder, reentrant):
        assert_equals_one_process(_checkpointed, 2, device, model_folder(9, 3, "qwen3", attention_bias=True), reentrant)

    @pytest.mark.parametrize("how", ["auto", "torch"])
    def test_lora(self, device, model_folder, how):
        assert_equals_one_process(_lora, 2, device, model_folder(9, 3, intermediate_size=23), how)

    def test_bfloat16(self, device, model_folder):
        folder = model_folder(9, 3, initializer_range=0.05)
        for got, expected in zip(
            patched(_bfloat16, 2, device, folder)[0], stock(_bfloat16, 1, device, folder)[0], strict=True
        ):
            assert (got - expected).norm() < 0.03 * expected.norm()

    @pytest.mark.parametrize("how", ["auto", "torch"])
    def test_with_fsdp2(self, device, model_folder, how):
        if IS_TRANSFORMERS_4 and (how, device) == ("auto", "cpu"):
            pytest.skip("given a device_mesh, stock transformers 4 loads only onto accelerators")
        assert_equals_one_process(_with_fsdp, 4, device, model_folder(9, 3, "qwen3"), how)

    @pytest.mark.parametrize(("how", "heads", "kv_heads"), [("auto", 9, 3), ("torch", 9, 3), ("torch", 4, 2)])
    def test_static_cache(self, device, model_folder, how, heads, kv_heads):
        folder = model_folder(heads, kv_heads)
        assert patched(_static_cache, 2, device, folder, how) == stock(_static_cache, 1, device, folder, how) * 2

    @pytest.mark.parametrize(("heads", "kv_heads"), [(4, 2), (9, 3)])
    def test_projections_sharded_one_by_one(self, device, model_folder, heads, kv_heads):
        assert_equals_one_process(_whole_life, 2, device, model_folder(heads, kv_heads, "qwen3"), "one by one")

    @pytest.mark.parametrize("how", ["auto", "torch"])
    @pytest.mark.parametrize("hook", ["register_hook", "register_post_accumulate_grad_hook"])
    def test_a_hook_that_only_watches_a_norm(self, device, model_folder, how, hook):
        assert_equals_one_process(_watched_norms, 2, device, model_folder(4, 2, "qwen3"), how, hook)

    @pytest.mark.parametrize("where", ["before accumulation", "after accumulation"])
    def test_a_script_that_sums_norm_gradients_keeps_its_bits(self, device, model_folder, where):
        folder = model_folder(4, 2, "qwen3")
        assert patched(_own_sums, 2, device, folder, where) == stock(_own_sums, 2, device, folder, where)

    def test_decoding_calls_a_hook_from_before_the_sharding(self, device, model_folder):
        assert_equals_one_process(_steered, 2, device, model_folder(4, 1))

    @pytest.mark.skipif(torch.__version__ < "2.13", reason="this dynamo cannot trace the exchange of heads")
    def test_compiles_whole(self, device, model_folder):
        assert_equals_one_process(_compiled, 2, device, model_folder(9, 3, num_hidden_layers=1))

    @pytest.mark.parametrize(
        ("heads", "kv_heads", "expected"), [(4, 2, [0, 0, 0]), (4, 1, [2, 2, 2]), (9, 3, [6, 8, 14])]
    )
    def test_exchanges_in_a_step_and_in_generating_3_and_6_tokens(
        self, device, model_folder, heads, kv_heads, expected
    ):
        assert patched(_exchanges, 2, device, model_folder(heads, kv_heads, num_hidden_layers=1)) == [expected] * 2

    def test_decoding_never_uses_stale_weights(self, device, model_folder):
        assert_equals_one_process(_weights_changed_between_generations, 2, device, model_folder(4, 1))

    @pytest.mark.parametrize(
        ("how", "family", "kv_heads"), [("auto", "llama", 2), ("torch", "llama", 2), ("auto", "olmo2", 1)]
    )
    def test_healthy_run_is_unchanged(self, device, model_folder, how, family, kv_heads):
        folder = model_folder(4, kv_heads, family)
        assert patched(_healthy, 2, device, folder, how) == stock(_healthy, 2, device, folder, how)

    @pytest.mark.parametrize("how", ["auto", "torch"])
    def test_users_can_have_the_error_instead(self, device, model_folder, how):
        patched(_refused, 2, device, model_folder(9, 3), how)

    def test_a_rank_without_the_fix_is_named(self, device, model_folder):
        with pytest.raises(RankFailure, match="not on in rank 1"):
            stock(_one_rank_unpatched, 2, device, model_folder(4, 1))
