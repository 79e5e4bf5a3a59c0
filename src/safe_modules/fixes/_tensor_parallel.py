"""What the tensor-parallel fixes share: the places where a model gets sharded, and the repairs made there."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from safe_modules.engine.fix import Hook
from safe_modules.engine.interventions import fire
from safe_modules.fixes._ranks import announce

UNEVEN_VARIABLE = "SAFE_MODULES_UNEVEN_HEADS"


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


def after_transformers_5(repair: Repair) -> Hook:
    module = "transformers.distributed.tensor_parallel"

    def wrapper(
        original: Callable[..., Any], /, model: Any, tp_mesh: Any, tp_plan: Any, *args: Any, **kwargs: Any
    ) -> Any:
        model = original(model, tp_mesh, tp_plan, *args, **kwargs)
        styles = sys.modules[module].ALL_PARALLEL_STYLES
        repair(
            Sharded(model, tp_mesh, {m: styles[tp_plan[name]] for name, m in model.named_modules() if name in tp_plan})
        )
        return model

    return Hook(module, "apply_tensor_parallelism", wrapper, ("model", "tp_mesh", "tp_plan"), optional=True)


def around_transformers_4(wrapper: Callable[..., Any]) -> Hook:
    parameters = ("model", "distributed_config", "device_mesh")
    return Hook("transformers.integrations.tensor_parallel", "distribute_model", wrapper, parameters, optional=True)


def after_transformers_4(repair: Repair) -> Hook:
    def wrapper(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        model = original(*args, **kwargs)  # First, because it skips any module that already has a hook.
        styles = sys.modules["transformers.integrations.tensor_parallel"].ALL_PARALLEL_STYLES
        planned = {module: styles[module._hf_tp_plan] for module in model.modules() if "_hf_tp_plan" in vars(module)}
        repair(Sharded(model, model._device_mesh, planned))
        return model

    return around_transformers_4(wrapper)


def after_parallelize_module(repair: Repair) -> Hook:
    """`parallelize_module` calls itself down to each layer. The repair runs when the outermost call returns."""
    calls: list[Any] = []

    def wrapper(
        original: Callable[..., Any],
        /,
        module: Any,
        device_mesh: Any = None,
        parallelize_plan: Any = None,
        **kwargs: Any,
    ) -> Any:
        from safe_modules.nn._tp.splits import note_style, noted_style, style_kind
        from safe_modules.nn._tp.survey import parent_of

        calls.append(module)
        try:
            result = original(module, device_mesh, parallelize_plan, **kwargs)
        finally:
            calls.pop()
        is_one_layer = style_kind(parallelize_plan) in ("ColwiseParallel", "RowwiseParallel")
        if is_one_layer:
            note_style(module, parallelize_plan)
        mesh = device_mesh or sys.modules["torch.distributed.device_mesh"]._mesh_resources.get_current_mesh()
        if not calls and mesh.ndim == 1 and mesh.get_coordinate() is not None:
            parent = parent_of(module) if is_one_layer else None
            model = module if parent is None else parent
            on_mesh = (m for m in model.modules() if noted_style(m) and getattr(m.weight, "device_mesh", None) == mesh)
            styles = {layer: noted_style(layer) for layer in on_mesh}
            repair(Sharded(model, mesh, styles, may_be_unfinished=any(m in styles for m in model.children())))
        return result

    parameters = ("module", "device_mesh", "parallelize_plan")
    return Hook("torch.distributed.tensor.parallel.api", "parallelize_module", wrapper, parameters)


def align_attentions(fix_id: str, sharded: Sharded, attentions: list[Any]) -> None:
    from safe_modules.nn._tp.alignment import align
    from safe_modules.nn._tp.exchange import Team

    uneven: Any = os.environ.get(UNEVEN_VARIABLE, "").strip().lower() or "pad"
    if uneven not in ("pad", "error"):
        raise ValueError(f'{UNEVEN_VARIABLE} must be "pad" or "error", not {os.environ[UNEVEN_VARIABLE]!r}')
    if not attentions:
        return
    group = sharded.mesh.get_group()
    for layer in align(attentions, Team(group), uneven, functools.partial(announce, fix_id, group)):
        split = f"{layer.num_heads} query and {layer.num_kv_heads} key/value heads over {group.size()} ranks"
        fire(fix_id, f"gave each rank whole attention heads, for {split}")


def sum_norm_gradients(fix_id: str, sharded: Sharded) -> None:
    from safe_modules.nn._tp.exchange import Team
    from safe_modules.nn._tp.shared_gradients import sum_gradients
    from safe_modules.nn._tp.survey import shared_modules

    norms = list(shared_modules(sharded.model, sharded.splits()))
    if norms:
        group = sharded.mesh.get_group()
        agreement = announce(fix_id, group)
        for norm in norms:
            sum_gradients(norm, Team(group), agreement, lambda _: fire(fix_id, "summed a shared parameter's gradient"))


def accept_uneven_widths(fix_id: str, sharded: Sharded) -> None:
    from safe_modules.nn._tp.rowwise import accept_uneven_input

    for module, split in sharded.splits().items():
        if accept_uneven_input(module, split, sharded.mesh):
            fire(fix_id, f"told a row-wise layer its input's width, {split.width} over {sharded.mesh.size()} ranks")
