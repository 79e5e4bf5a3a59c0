from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import at_steps
from safe_modules.fixes.fsdp import FSDP2_UNIT

_FLAT = "torch.distributed.fsdp._flat_param"

FIX = Fix(
    id="torch.optimizer-before-sharding",
    kinds=("refuses", "warns"),
    added_in="0.2.0",
    symptom="An optimizer that was built before the model was sharded trains nothing, with no error.",
    cause="Sharding replaces the parameters. The optimizer keeps the old ones, which never get a gradient.",
    remedy="Refuse a step in which the model has gradients and the optimizer only old parameters. Warn if it has some.",
    links=("https://github.com/huggingface/accelerate/issues/3256", "https://github.com/pytorch/pytorch/issues/107843"),
    relies_on=(Names(_FLAT, "FlatParamHandle", "_use_orig_params"),),
)


@FIX.wraps(FSDP2_UNIT, "FSDPParamGroup.__init__", "self", "params", "modules")
def _fsdp2(original: Callable[..., None], unit: Any, /, params: Any, modules: Any, *args: Any, **kwargs: Any) -> None:
    from safe_modules.fixes.fsdp import _replaced

    original(unit, params, modules, *args, **kwargs)
    _replaced.note(params, modules[0])


@FIX.wraps(_FLAT, "FlatParamHandle.__init__", "self", "params", "fully_sharded_module")
def _fsdp1(
    original: Callable[..., None], handle: Any, /, params: Any, fully_sharded_module: Any, *args: Any, **kwargs: Any
) -> None:
    from safe_modules.fixes.fsdp import _replaced

    original(handle, params, fully_sharded_module, *args, **kwargs)
    if not handle._use_orig_params:
        _replaced.note(params, fully_sharded_module)


@FIX.wraps("torch.distributed.tensor._api", "distribute_module", "module")
def _tensor_parallel(original: Callable[..., Any], /, module: Any, *args: Any, **kwargs: Any) -> Any:
    from safe_modules.fixes.fsdp import _replaced

    before = list(module.parameters())
    result = original(module, *args, **kwargs)
    kept = set(map(id, module.parameters()))
    _replaced.note((each for each in before if id(each) not in kept), module)
    return result


@at_steps(FIX, "post")
def _has_stepped(optimizer: Any, *_: Any) -> None:
    replaced = sys.modules.get("safe_modules.fixes.fsdp._replaced")
    if replaced is None or not replaced.any_is_alive():
        return
    trainable = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
    if idle := replaced.idle_among(trainable):
        kind, advice = type(optimizer).__name__, "Build the optimizer after the model is sharded."
        if len(idle) == len(trainable):
            raise FIX.refusal(
                f"this {kind} optimizer trains nothing: its parameters are not the model's, since sharding has "
                f"replaced them. {advice}"
            )
        FIX.warn(
            f"this {kind} optimizer has {len(idle)} parameters that sharding has replaced, so it does not train the "
            f"model's. {advice}",
            topic=kind,
        )
