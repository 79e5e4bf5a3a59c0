"""What the tensor-parallel fixes share: the moments at which a model gets sharded, and the repairs made then."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from safe_modules._runtime.events import is_being_traced, is_imported, no_way_back
from safe_modules.engine.fix import Fix, Hook, Moment, Names
from safe_modules.fixes._shared import ONLY_READS_A_NORM, RANKS, at_steps

UNEVEN_VARIABLE = "SAFE_MODULES_UNEVEN_HEADS"
TRANSFORMERS_4, TRANSFORMERS_5 = "transformers.integrations.tensor_parallel", "transformers.distributed.tensor_parallel"

_SUMMED = "summed over the ranks the gradient of a parameter that all heads share, such as q_norm's"

HF_PLAN = Names(TRANSFORMERS_4, "add_tensor_parallel_hooks_to_module", "_hf_tp_plan", gone_in="5")
_MODULES = (
    *RANKS,
    Names("torch.nn.modules.module", "Module", "_modules _parameters _forward_hooks _forward_pre_hooks"),
    Names("torch", "Tensor", "_version _post_accumulate_grad_hooks"),
)


class Sharded(NamedTuple):
    """A model that has just been given its parallel styles."""

    model: Any
    mesh: Any
    styles: Any
    """Maps modules to their styles."""

    may_be_unfinished: bool = False
    """The script shards layer by layer, and may yet come to the rest."""

    def splits(self) -> dict[Any, Any]:
        from safe_modules.nn._tp.splits import split_by_style

        styled = (module for module in self.model.modules() if module in self.styles)
        splits = {module: split_by_style(self.styles[module], module, self.mesh.size()) for module in styled}
        return {module: split for module, split in splits.items() if split is not None}

    def attentions(self) -> list[Any]:
        from safe_modules.nn._tp.survey import find_attentions

        return list(find_attentions(self.model, self.splits()))


Repair = Callable[[Sharded], None]


def _after_transformers_5(
    repair: Repair, original: Callable[..., Any], /, model: Any, tp_mesh: Any, tp_plan: Any, *args: Any, **kwargs: Any
) -> Any:
    model = original(model, tp_mesh, tp_plan, *args, **kwargs)
    styles = sys.modules[TRANSFORMERS_5].ALL_PARALLEL_STYLES
    repair(Sharded(model, tp_mesh, {m: styles[tp_plan[name]] for name, m in model.named_modules() if name in tp_plan}))
    return model


def _after_transformers_4(repair: Repair, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    model = original(*args, **kwargs)  # First, because it skips any module that already has a hook.
    styles = sys.modules[TRANSFORMERS_4].ALL_PARALLEL_STYLES
    planned = {module: styles[module._hf_tp_plan] for module in model.modules() if "_hf_tp_plan" in vars(module)}
    repair(Sharded(model, model._device_mesh, planned))
    return model


_parallelizing: list[Repair] = []


def _after_parallelize_module(
    repair: Repair,
    original: Callable[..., Any],
    /,
    module: Any,
    device_mesh: Any = None,
    parallelize_plan: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`parallelize_module` calls itself down to each layer. The repair runs when the outermost call returns."""
    from safe_modules.nn._tp.splits import note_style, noted_style, style_kind
    from safe_modules.nn._tp.survey import parent_of

    _parallelizing.append(repair)
    try:
        result = original(module, device_mesh, parallelize_plan, *args, **kwargs)
    finally:
        _parallelizing.remove(repair)
    is_one_layer = style_kind(parallelize_plan) in ("ColwiseParallel", "RowwiseParallel")
    if is_one_layer:
        note_style(module, parallelize_plan)
    mesh = device_mesh or sys.modules["torch.distributed.device_mesh"]._mesh_resources.get_current_mesh()
    if repair not in _parallelizing and mesh.ndim == 1 and mesh.get_coordinate() is not None:
        parent = parent_of(module) if is_one_layer else None
        model = module if parent is None else parent
        on_mesh = (m for m in model.modules() if noted_style(m) and getattr(m.weight, "device_mesh", None) == mesh)
        styles = {layer: noted_style(layer) for layer in on_mesh}
        repair(Sharded(model, mesh, styles, may_be_unfinished=any(m in styles for m in model.children())))
    return result


transformers_5_shards = Moment(
    (
        Hook(
            TRANSFORMERS_5,
            "apply_tensor_parallelism",
            _after_transformers_5,
            ("model", "tp_mesh", "tp_plan"),
            new_in="5.27.1",
        ),
    ),
    (
        *_MODULES,
        Names(TRANSFORMERS_5, "", "ALL_PARALLEL_STYLES ColwiseParallel RowwiseParallel", new_in="5.27.1"),
        Names(TRANSFORMERS_5, "UnitColwiseParallel", "_unit_mesh use_local_output output_layouts", new_in="5.27.1"),
        Names(TRANSFORMERS_5, "UnitRowwiseParallel", "_unit_mesh input_layouts", new_in="5.27.1"),
    ),
)
transformers_4_shards = Moment(
    (
        Hook(
            TRANSFORMERS_4,
            "distribute_model",
            _after_transformers_4,
            ("model", "distributed_config", "device_mesh"),
            gone_in="5",
        ),
    ),
    (
        *_MODULES,
        HF_PLAN,
        Names(TRANSFORMERS_4, "", "ALL_PARALLEL_STYLES", gone_in="5"),
        Names(TRANSFORMERS_4, "distribute_model", "_device_mesh _tp_size", gone_in="5"),
        Names(TRANSFORMERS_4, "ColwiseParallel", "use_local_output output_layouts", gone_in="5"),
        Names(TRANSFORMERS_4, "RowwiseParallel", "input_layouts use_dtensor", gone_in="5"),
    ),
)
transformers_shards = Moment(
    transformers_5_shards.hooks + transformers_4_shards.hooks,
    transformers_5_shards.relies_on + transformers_4_shards.relies_on,
)
torch_shards = Moment(
    (
        Hook(
            "torch.distributed.tensor.parallel.api",
            "parallelize_module",
            _after_parallelize_module,
            ("module", "device_mesh", "parallelize_plan"),
        ),
    ),
    (
        *_MODULES,
        Names("torch.distributed.device_mesh", "_mesh_resources", "get_current_mesh"),
        Names("torch.distributed.tensor.parallel.style", "ColwiseParallel", "_prepare_input_fn _prepare_output_fn"),
    ),
)


def announce(fix: Fix, group: Any) -> Callable[[], object]:
    """Sharding is no collective. Returns what to call before the repair first communicates, in a forward pass."""
    from safe_modules._runtime.ranks import Ranks

    ranks = Ranks.of(group)
    ranks.announce(fix.id)
    return functools.partial(ranks.all_have, fix.id)


def align_attentions(fix: Fix, sharded: Sharded, attentions: list[Any]) -> None:
    from safe_modules.nn._tp.alignment import align
    from safe_modules.nn._tp.exchange import Team

    uneven: Any = os.environ.get(UNEVEN_VARIABLE, "").strip().lower() or "pad"
    if uneven not in ("pad", "error"):
        raise fix.refusal(
            f'{UNEVEN_VARIABLE} must be "pad" or "error", not {os.environ[UNEVEN_VARIABLE]!r}', ValueError
        )
    if not attentions:
        return
    group = sharded.mesh.get_group()
    for layer in align(attentions, Team(group), uneven, functools.partial(announce, fix, group)):
        split = f"{layer.num_heads} query and {layer.num_kv_heads} key/value heads over {group.size()} ranks"
        fix.repaired(f"gave each rank whole attention heads, for {split}")


def sum_norm_gradients(fix: Fix, sharded: Sharded) -> None:
    from safe_modules.nn._tp.exchange import Team
    from safe_modules.nn._tp.shared_gradients import sum_gradients
    from safe_modules.nn._tp.survey import shared_modules

    if norms := list(shared_modules(sharded.model, sharded.splits())):
        group = sharded.mesh.get_group()
        agreement = announce(fix, group)
        for norm in norms:
            sum_gradients(norm, Team(group), agreement, lambda _: fix.repaired(_SUMMED))


def sum_after_the_script(fix: Fix) -> None:
    """A careful script sums those gradients itself, so our sum comes as late as it can, and looks out for theirs."""
    fix.wraps("torch.optim.optimizer", "Optimizer.add_param_group")(_add_param_group)
    fix.wraps("torch.nn.utils.clip_grad", "clip_grad_norm_", "parameters", "max_norm", outermost=True)(_clip)
    fix.wraps("torch.nn.utils.clip_grad", "_get_total_norm", "tensors")(_total_norm)
    fix.wraps("torch.amp.grad_scaler", "GradScaler.unscale_", "self", "optimizer")(_unscale)
    at_steps(fix, "pre")(_before_step)
    fix.wraps("torch.distributed.distributed_c10d", "ProcessGroup.allreduce", outermost=True)(_all_reduce)
    fix.relies_on += (Names("torch", "_C", "_current_graph_task_id"),)


# Not imported unless something has been sharded.
_SHARED_GRADIENTS, _PARTIAL_GRADIENT = "safe_modules.nn._tp.shared_gradients", "safe_modules.nn._tp.partial_gradient"
_INLINE = ("<listcomp>", "<dictcomp>", "<genexpr>")  # These have frames of their own.


def _add_param_group(original: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(optimizer, *args, **kwargs)
    if not is_being_traced() and is_imported(_SHARED_GRADIENTS):
        sys.modules[_SHARED_GRADIENTS].optimizer_takes(optimizer.param_groups[-1]["params"])
    return result


def _clip(original: Callable[..., Any], /, parameters: Any, max_norm: Any, *args: Any, **kwargs: Any) -> Any:
    if is_being_traced() or not is_imported(_SHARED_GRADIENTS):
        return original(parameters, max_norm, *args, **kwargs)
    with no_way_back():  # An iterator cannot be read again.
        listed = [parameters] if isinstance(parameters, sys.modules["torch"].Tensor) else list(parameters)
        # One rank may read a norm alone, unless that communicates anyway.
        if max_norm < ONLY_READS_A_NORM or any(hasattr(each, "device_mesh") for each in listed):
            sys.modules[_SHARED_GRADIENTS].before_use(listed)
    return original(listed or parameters, max_norm, *args, **kwargs)  # torch warns of a generator that is empty.


def _total_norm(original: Callable[..., Any], /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """Trainer, accelerate and many scripts clip in two calls, since one does not take plain tensors beside DTensors."""
    if is_being_traced() or not is_imported(_SHARED_GRADIENTS) or not _caller_goes_on_to_clip():
        return original(tensors, *args, **kwargs)
    with no_way_back():
        listed = [tensors] if isinstance(tensors, sys.modules["torch"].Tensor) else list(tensors)
        sys.modules[_SHARED_GRADIENTS].before_norm(listed)
    return original(listed, *args, **kwargs)


def _caller_goes_on_to_clip() -> bool:
    """One that only reads a norm may be on one rank alone, and the call itself does not say which it is."""
    frame: Any = sys._getframe()
    while frame.f_back and (_is_ours(frame) or frame.f_code.co_name in _INLINE):
        frame = frame.f_back
    return "clip_grads_with_norm_" in frame.f_code.co_names


def _is_ours(frame: Any) -> bool:
    return frame.f_globals.get("__name__", "").startswith("safe_modules.")


def _unscale(original: Callable[..., Any], scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_being_traced() and scaler.is_enabled() and is_imported(_SHARED_GRADIENTS):
        sys.modules[_SHARED_GRADIENTS].before_unscaling(_parameters_of(optimizer))
    return original(scaler, optimizer, *args, **kwargs)


def _parameters_of(optimizer: Any) -> Iterator[Any]:
    return (each for group in optimizer.param_groups for each in group["params"])


def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """With a closure, as under Lightning, backward is yet to come. The step then gets one that ends with our sum."""
    if not is_imported(_SHARED_GRADIENTS):
        return None
    gradients, closure = sys.modules[_SHARED_GRADIENTS], kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not callable(closure) or isinstance(closure, sys.modules["torch"].nn.Module):
        return gradients.before_use(_parameters_of(optimizer))
    if not gradients.before_closure(_parameters_of(optimizer)):
        return None

    def summing(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        gradients.before_use(_parameters_of(optimizer))
        return loss

    return (args, kwargs | {"closure": summing}) if "closure" in kwargs else ((optimizer, summing, *args[2:]), kwargs)


def _all_reduce(original: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args and is_imported(_PARTIAL_GRADIENT):
        sys.modules[_PARTIAL_GRADIENT].before_all_reduce(group, *args[:2])
    return original(group, *args, **kwargs)


def accept_uneven_widths(fix: Fix, sharded: Sharded) -> None:
    from safe_modules.nn._tp.rowwise import accept_uneven_input

    for module, split in sharded.splits().items():
        if accept_uneven_input(module, split, sharded.mesh):
            fix.repaired(
                f"let a row-wise layer take {split.width} features, which {sharded.mesh.size()} ranks do not divide"
            )
