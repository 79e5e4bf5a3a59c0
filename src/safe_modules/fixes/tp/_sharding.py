"""What the tensor-parallel fixes share: the moments at which a model gets sharded, and the repairs made then."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from safe_modules._runtime.events import is_being_traced, is_imported, no_way_back
from safe_modules.engine.fix import Fix, Hook, Moment, Names, arguments_of
from safe_modules.engine.upstream import release_numbers
from safe_modules.fixes._shared import ONLY_READS_A_NORM, RANKS, at_steps

UNEVEN_VARIABLE = "SAFE_MODULES_UNEVEN_HEADS"

# transformers has had three designs. Up to 5.15 a style adds hooks to its layer, and the weights are cut as they load:
# into DTensors up to 5.0, and into plain tensors from 5.1. From 5.16 a style makes DTensors at once, and wraps forward.
HOOKED, WRAPPED = "transformers.integrations.tensor_parallel", "transformers.distributed.tensor_parallel"
PLAIN_SINCE, WRAPPED_SINCE, UNITS_SINCE = "5.1", "5.16", "5.25"

_SUMMED = "summed over the ranks the gradient of a parameter that all heads share, such as q_norm's"

HF_PLAN = Names(HOOKED, "add_tensor_parallel_hooks_to_module", "_hf_tp_plan", gone_in=WRAPPED_SINCE)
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


def _after_wrapping(
    repair: Repair, original: Callable[..., Any], /, model: Any, tp_mesh: Any, *args: Any, **kwargs: Any
) -> Any:
    given = arguments_of(original, model, tp_mesh, *args, **kwargs).get("tp_plan")
    model = original(model, tp_mesh, *args, **kwargs)
    plan, styles = (model.tp_plan or {}) if given is None else given, sys.modules[WRAPPED].ALL_PARALLEL_STYLES
    # Up to 5.22 a plan has a star for each layer's number.
    names = {m: plan.get(name) or plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name)) for name, m in model.named_modules()}
    repair(Sharded(model, tp_mesh, {module: styles[name] for module, name in names.items() if name}))
    return model


def _after_hooking(repair: Repair, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    model = original(*args, **kwargs)  # First, because it skips any module that already has a hook.
    styles = sys.modules[HOOKED].ALL_PARALLEL_STYLES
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


_STYLES = (
    HF_PLAN,
    Names(HOOKED, "", "ALL_PARALLEL_STYLES", gone_in=WRAPPED_SINCE),
    Names(HOOKED, "distribute_model", "_device_mesh _tp_size", gone_in="5.15"),
    Names(HOOKED, "apply_tensor_parallelism", "_device_mesh", new_in="5.15", gone_in=WRAPPED_SINCE),
    Names(HOOKED, "ColwiseParallel", "use_local_output output_layouts", gone_in=PLAIN_SINCE),
    Names(HOOKED, "RowwiseParallel", "input_layouts", gone_in=PLAIN_SINCE),
    Names(HOOKED, "ColwiseParallel", "gather_output", new_in=PLAIN_SINCE, gone_in=WRAPPED_SINCE),
    Names(HOOKED, "RowwiseParallel", "split_input", new_in=PLAIN_SINCE, gone_in=WRAPPED_SINCE),
    Names(WRAPPED, "", "ALL_PARALLEL_STYLES", new_in=WRAPPED_SINCE),
    Names(WRAPPED, "ColwiseParallel", "use_local_output output_layouts", new_in=WRAPPED_SINCE),
    Names(WRAPPED, "RowwiseParallel", "input_layouts", new_in=WRAPPED_SINCE),
    Names(WRAPPED, "UnitColwiseParallel", "_unit_mesh? use_local_output output_layouts", new_in=UNITS_SINCE),
    Names(WRAPPED, "UnitRowwiseParallel", "_unit_mesh? input_layouts", new_in=UNITS_SINCE),
)
_SHARDERS = (
    Hook(HOOKED, "distribute_model", _after_hooking, ("model",), gone_in="5.15"),
    Hook(HOOKED, "apply_tensor_parallelism", _after_hooking, ("model",), new_in="5.15", gone_in=WRAPPED_SINCE),
    Hook(WRAPPED, "apply_tensor_parallelism", _after_wrapping, ("model", "tp_mesh"), new_in=WRAPPED_SINCE),
)


def transformers_shards(since: str | None = None, until: str | None = None) -> Moment:
    """On the releases from `since` up to, but without, `until`."""
    hooks = []
    for hook in _SHARDERS:
        new_in = max(filter(None, (hook.new_in, since)), key=release_numbers, default=None)
        gone_in = min(filter(None, (hook.gone_in, until)), key=release_numbers, default=None)
        if not (new_in and gone_in) or release_numbers(new_in) < release_numbers(gone_in):
            hooks.append(hook._replace(new_in=new_in, gone_in=gone_in, only_in_range=True))
    modules = {hook.module for hook in hooks}
    return Moment(tuple(hooks), (*_MODULES, *(names for names in _STYLES if names.module in modules)))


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
