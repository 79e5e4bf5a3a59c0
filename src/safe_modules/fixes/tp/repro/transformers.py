from __future__ import annotations

import importlib
import importlib.util
import inspect
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo  # Each rank would import it anew.
import torch.distributed as dist
import transformers
from safetensors.torch import safe_open, save_file
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoConfig, AutoModelForCausalLM

from safe_modules.fixes._repro import CannotRun, Outcome
from safe_modules.fixes._repro.ranks import on_ranks, whole
from safe_modules.fixes._repro.trainer import SIZES
from safe_modules.fixes.tp._sharding import HOOKED, WRAPPED
from safe_modules.fixes.tp.repro.torch import TOKENS, UNEVEN_WIDTH, compare, gradients

Observe = Callable[[Any, str], dict[str, Tensor]]


def logits(model: Any, device: str) -> dict[str, Tensor]:
    with torch.no_grad():
        return {"logits": model(TOKENS[0].to(device)).logits.cpu()}


def accumulated_gradients(model: Any, device: str) -> dict[str, Tensor]:
    for batch in TOKENS.to(device):
        model(batch, labels=batch).loss.backward()
    return gradients(model)


def by_its_own_plan(ranks: int) -> dict[str, Any]:
    """What makes `from_pretrained` shard the model. transformers 5.15 takes no `tp_plan`."""
    if transformers.__version__.startswith("5.15."):
        return {"distributed_config": transformers.distributed.DistributedConfig(tp_size=ranks)}
    return {"tp_plan": "auto"}


def _load_and_observe(device: str, sharded: bool, folder: str, observe: Observe, options: dict[str, Any]) -> Any:
    model = AutoModelForCausalLM.from_pretrained(folder, **options if sharded else {})
    return observe(model if sharded else model.to(device), device)


def save_tiny_model(folder: str, family: str = "llama", **settings: Any) -> None:
    sizes = {"vocab_size": 32, "hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 1, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model(family, initializer_range=0.2, **sizes | heads | settings)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def compare_loaded(
    device: str,
    observe: Observe,
    known_error: str | None = None,
    options: dict[str, Any] | None = None,
    family: str = "llama",
    **settings: Any,
) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder, family, **settings)
        return compare(_load_and_observe, device, known_error, folder, observe, options or by_its_own_plan(2))


def tp_head_split(device: str) -> Outcome:
    """Nine query and three key heads on two ranks, as in SmolLM2, train as one process does."""
    heads: dict[str, Any] = {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 18}
    return compare_loaded(device, accumulated_gradients, "is invalid for input of size", **heads)


def tp_unit_heads(device: str) -> Outcome:
    """The unit styles give the logits of one process for six query and three key heads on two ranks."""
    try:
        styles = importlib.import_module(WRAPPED).ALL_PARALLEL_STYLES
    except ModuleNotFoundError:
        styles = ()
    if "unit_colwise" not in styles:
        return Outcome(True, "this release has no unit styles")
    plan = {f"model.layers.*.self_attn.{name}_proj": "unit_colwise" for name in "qkv"}
    plan["model.layers.*.self_attn.o_proj"] = "unit_rowwise"
    options = {"distributed_config": {"tp_size": 2, "tp_plan": plan}}
    return compare_loaded(device, logits, options=options, num_attention_heads=6, num_key_value_heads=3)


def tp_norm_gradients(device: str) -> Outcome:
    """Qwen3's gradients over two micro-batches, on an even split, equal those of one process."""
    return compare_loaded(device, accumulated_gradients, family="qwen3")


EXPERTS = {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 8, "moe_layer_start_index": 0}


def _replicated_gradients(model: Any, device: str) -> dict[str, Tensor]:
    batch = TOKENS[0].to(device)
    model(batch, labels=batch, output_router_logits=True).loss.backward()
    names = ("model.layers.0.mlp.gate.weight", "model.layers.0.post_attention_layernorm.weight")
    return {f"gradient of {name}": model.get_parameter(name).grad.cpu() for name in names}


def tp_gather_gradients(device: str) -> Outcome:
    """A mixture of experts has one process's gradients, with its router's own loss too."""
    settings: dict[str, Any] = {"router_aux_loss_coef": 1.0, "tie_word_embeddings": False, **EXPERTS}
    return compare_loaded(device, _replicated_gradients, family="ernie4_5_moe", **settings)


def tp_uneven_width(device: str) -> Outcome:
    """An MLP of odd width trains on two ranks as one process does."""
    return compare_loaded(device, accumulated_gradients, UNEVEN_WIDTH, intermediate_size=21)


def _weights_after_forward(model: Any, device: str) -> dict[str, Tensor]:
    return logits(model, device) | {name: whole(tensor) for name, tensor in model.state_dict().items()}


def tp_lost_bias(device: str) -> Outcome:
    """After a forward, a model with biases still has all the weights that one process has."""
    return compare_loaded(device, _weights_after_forward, attention_bias=True)


BLOCK = 8


def _scale_of_each(scales: Tensor, shape: torch.Size) -> Tensor:
    return scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[: shape[0], : shape[1]]


def shard(device: str, width: int, style: str) -> bool | str:
    """Whether this rank has its weights' scales, or the refusal. Without a GPU, `from_pretrained` would dequantize."""
    from transformers.integrations.finegrained_fp8 import FP8Linear

    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    model.lm_head, model._mesh_manager = FP8Linear(width, width, block_size=(BLOCK, BLOCK)), None
    scales = model.lm_head.weight_scale_inv.detach()
    scales.copy_(torch.arange(scales.numel()).view_as(scales))
    expected = _scale_of_each(scales, model.lm_head.weight.shape).chunk(dist.get_world_size(), int(style == "rowwise"))
    try:
        weight, scales = _shard_the_head(model, init_device_mesh(device, (dist.get_world_size(),)), style)
    except ValueError as error:
        if "lm_head.weight" not in str(error):
            raise
        return str(error)
    return _scale_of_each(scales.cpu(), weight.shape).equal(expected[dist.get_rank()])


def _shard_the_head(model: Any, mesh: Any, style: str) -> list[Tensor]:
    """This rank's weight and scales, as `from_pretrained` would cut them."""
    names = ("weight", "weight_scale_inv")
    if importlib.util.find_spec(WRAPPED):
        model._tp_plan = dict.fromkeys(("lm_head", *(f"lm_head.{name}" for name in names)), style)
        apply = importlib.import_module(WRAPPED).apply_tensor_parallelism
        apply(model, mesh, *[model._tp_plan] * ("tp_plan" in inspect.signature(apply).parameters))
        return [model.lm_head.get_parameter(name).to_local() for name in names]
    hooked, plan = importlib.import_module(HOOKED), {"lm_head": style}
    if hasattr(hooked, "distribute_model"):
        hooked.distribute_model(model, plan, None, mesh, mesh.size())
    else:
        hooked.apply_tensor_parallelism(model, plan, hooked.DistributedConfig(tp_size=mesh.size()), mesh)
    wholes, cutter = dict(model.lm_head.named_parameters()), type(hooked.ALL_PARALLEL_STYLES[style])
    place = {"device_mesh": mesh, "rank": mesh.get_local_rank()}
    with tempfile.NamedTemporaryFile() as file:
        save_file(wholes, file.name)
        with safe_open(file.name, "pt") as saved:
            return [cutter(**place, empty_param=wholes[n]).shard_tensor(saved.get_slice(n)).clone() for n in names]


def tp_block_scales(device: str) -> Outcome:
    """Each rank's chunk of an FP8 weight, with its own scales, is that chunk of the whole; or it is refused."""
    if transformers.__version__.startswith("4."):
        return Outcome(True, "this transformers has FP8 layers only on a GPU, and is not covered")
    results = on_ranks(shard, 2, device, 3 * BLOCK, "colwise")
    if all(isinstance(result, str) for result in results):
        return Outcome(True, "refused")
    return Outcome(all(results), f"{results.count(False)} of 2 ranks hold other blocks' scales")


def load_quantized(device: str, folder: str, scheme: Any = None) -> Any:
    from torchao.quantization import Int8WeightOnlyConfig

    scheme = scheme or Int8WeightOnlyConfig()
    where = by_its_own_plan(ranks) if (ranks := dist.get_world_size()) > 1 else {"device_map": device}
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=transformers.TorchAoConfig(scheme), **where)


def _logits(device: str, folder: str) -> torch.Tensor:
    return logits(load_quantized(device, folder), device)["logits"]


def tp_torchao(device: str) -> Outcome:
    """Two ranks that quantize a model as it loads give one process's logits."""
    if transformers.__version__.startswith("4."):
        return Outcome(True, "this transformers does not quantize the chunks of a sharded model")
    if importlib.util.find_spec("torchao") is None:
        raise CannotRun("it needs torchao")
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder)
        expected, got = (on_ranks(_logits, ranks, device, folder)[0] for ranks in (1, 2))
    gap = float((got - expected).abs().max())
    return Outcome(gap < 1e-4, f"logits differ from one process by {gap:.1e}")


_TIED_ERRORS = "mixed torch.Tensor and DTensor|Expected input batch_size"


def tp_tied_embeddings(device: str) -> Outcome:
    """A model with tied embeddings trains on an even split as one process does."""
    return compare_loaded(device, accumulated_gradients, _TIED_ERRORS, tie_word_embeddings=True)


def _decay_after_a_step(model: Any, device: str) -> dict[str, Tensor]:
    batch = TOKENS[0].to(device)
    model(batch, labels=batch).loss.backward()
    torch.optim.SGD(model.parameters(), 1.0, foreach=False).step()
    return {name: whole(tensor) for name, tensor in model.state_dict().items() if name.endswith("_decay")}


def tp_trained_buffers(device: str) -> Outcome:
    """After a step, the buffers of a model with linear attention are those of one process."""
    sizes: dict[str, Any] = {"num_hidden_layers": 2, "num_local_experts": 2, "block_size": 4, "intermediate_size": 16}
    return compare_loaded(device, _decay_after_a_step, family="minimax", **sizes)
