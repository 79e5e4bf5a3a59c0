"""Each rank's chunk of an FP8 weight, with the scales that it holds, is that chunk of the whole; or it is refused."""

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from safe_modules.repro import Outcome
from safe_modules.repro._ranks import on_ranks
from safe_modules.repro._trainer import SIZES

BLOCK = 8


def _scale_of_each(scales: Tensor, shape: torch.Size) -> Tensor:
    return scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[: shape[0], : shape[1]]


def shard(device: str, width: int, style: str) -> bool | str:
    """Whether this rank has its weights' scales, or the refusal. Without a GPU, `from_pretrained` would dequantize."""
    from transformers.distributed import tensor_parallel
    from transformers.integrations.finegrained_fp8 import FP8Linear

    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    model.lm_head, model._mesh_manager = FP8Linear(width, width, (BLOCK, BLOCK)), None
    scales = model.lm_head.weight_scale_inv.detach()
    scales.copy_(torch.arange(scales.numel()).view_as(scales))
    expected = _scale_of_each(scales, model.lm_head.weight.shape).chunk(dist.get_world_size(), int(style == "rowwise"))
    plan = dict.fromkeys(("lm_head", "lm_head.weight", "lm_head.weight_scale_inv"), style)
    try:
        tensor_parallel.apply_tensor_parallelism(model, init_device_mesh(device, (dist.get_world_size(),)), plan)
    except ValueError as error:
        if "lm_head.weight" not in str(error):
            raise
        return str(error)
    held = _scale_of_each(model.lm_head.weight_scale_inv.to_local().cpu(), model.lm_head.weight.to_local().shape)
    return held.equal(expected[dist.get_rank()])


def check(device: str) -> Outcome:
    if transformers.__version__.startswith("4."):
        return Outcome(True, "this transformers has FP8 layers only on a GPU, and is not covered")
    results = on_ranks(shard, 2, device, 3 * BLOCK, "colwise")
    if all(isinstance(result, str) for result in results):
        return Outcome(True, "refused")
    return Outcome(all(results), f"{results.count(False)} of 2 ranks hold other blocks' scales")
