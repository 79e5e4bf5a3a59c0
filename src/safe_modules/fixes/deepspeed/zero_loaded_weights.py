from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import is_being_traced, no_way_back
from safe_modules._runtime.state import Attachment, Slot
from safe_modules.engine.fix import BugReport, Fix, Names
from safe_modules.fixes.deepspeed import BF16, ENGINE, STAGE_1_AND_2

FIX = Fix(
    id="deepspeed.zero-loaded-weights",
    kinds=("repairs",),
    added_in="0.2.0",
    changes_results=True,
    symptom="Under ZeRO-1 or ZeRO-2, weights that are loaded after initialize last for one forward, with no error.",
    cause="The optimizer made its master copy at initialize, and each step writes that over the model.",
    remedy="Note what load_state_dict writes, and put it in the master copy at the next step, and in checkpoints.",
    affected="deepspeed 0.17.2 to 0.20.3, at least",
    links=(
        "https://github.com/deepspeedai/DeepSpeed/issues/6411",
        "https://github.com/deepspeedai/DeepSpeed/issues/762",
    ),
    relies_on=(
        Names(STAGE_1_AND_2, "DeepSpeedZeroOptimizer", "bit16_groups _hp_mapping"),
        Names(BF16, "BF16_Optimizer", "bf16_groups"),
        Names(
            "deepspeed.utils.tensor_fragment", "tensor_fragment", "hp_fragment hp_fragment_address lp_fragment_address"
        ),
        Names("torch", "Tensor", "_version"),
    ),
    no_diff_because="The engine would have to watch every submodule's loads, which is upstream's to design.",
    bug_report=BugReport(
        title="ZeRO-1 and ZeRO-2 silently throw away weights that are loaded after deepspeed.initialize",
        proposal=(
            "Note in a load_state_dict hook which parameters were written, and before the next step copy the values "
            "that differ into the master weights. refresh_fp32_params is no cure in half precision, since it rounds "
            "all the other master weights too. Short of that, warn in the hook."
        ),
    ),
)

_members: Slot[set[int]] = Slot("members")
"""For each optimizer with a master copy: its parameters' ids."""
_loaded: Attachment[dict[int, Any]] = Attachment("loaded")
"""The loads into this rank's part of that copy since the last step, by parameter id."""


@FIX.wraps(ENGINE, "DeepSpeedEngine.__init__")
def _init(original: Callable[..., None], engine: Any, /, *args: Any, **kwargs: Any) -> None:
    from safe_modules._deepspeed.master_weights import groups_of

    original(engine, *args, **kwargs)
    if groups := groups_of(engine.optimizer):
        _members.set(engine.optimizer, {id(each) for group in groups for each in group})


@FIX.wraps("torch.nn.modules.module", "Module.load_state_dict")
def _load_state_dict(original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if is_being_traced() or not (optimizers := _members.items()):
        return original(module, *args, **kwargs)
    from safe_modules._deepspeed.master_weights import Load

    before = [(p, p._version, each) for p in module.parameters() for each, members in optimizers if id(p) in members]
    try:
        return original(module, *args, **kwargs)
    finally:  # A strict load raises only when it has written what fits.
        for parameter, version, optimizer in before:
            if parameter._version != version and parameter._hp_mapping is not None:
                _loaded.ensure(optimizer, dict)[id(parameter)] = Load.of(parameter)


@FIX.wraps(ENGINE, "DeepSpeedEngine.load_module_state_dict")
def _load_from_checkpoint(original: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A checkpoint has master weights of its own."""
    result = original(engine, *args, **kwargs)
    if loaded := _loaded.get(engine.optimizer):
        loaded.clear()
    return result


@FIX.wraps(ENGINE, "DeepSpeedEngine._take_model_step")
def _take_model_step(original: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    if loaded := _loaded.get(engine.optimizer):
        from safe_modules._deepspeed.master_weights import adopt

        with no_way_back():
            if adopt(list(loaded.values())):
                FIX.repaired("copied the weights that were loaded after initialize to ZeRO's master copy")
        loaded.clear()
    return original(engine, *args, **kwargs)


@FIX.wraps(BF16, "BF16_Optimizer.state_dict")
@FIX.wraps(STAGE_1_AND_2, "DeepSpeedZeroOptimizer.state_dict")
def _state_dict(original: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    state = original(optimizer, *args, **kwargs)
    if loaded := _loaded.get(optimizer):
        from safe_modules._deepspeed.master_weights import merged

        state["single_partition_of_fp32_groups"] = merged(optimizer, loaded, state["single_partition_of_fp32_groups"])
    return state
