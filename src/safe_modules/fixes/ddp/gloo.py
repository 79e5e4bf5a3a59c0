"""Collectives that gloo gets wrong, with no error."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import is_being_traced, no_way_back
from safe_modules.engine.fix import Fix, Names, arguments_of
from safe_modules.engine.upstream import release_numbers

_MODULE, _FUNCTIONAL = "torch.distributed.distributed_c10d", "torch.distributed._functional_collectives"
_WITH_ITS_OP = "made a reduce-scatter with the op that was asked for, where gloo would have summed"

STRIDED = Fix(
    id="torch.gloo-strided",
    kinds=("repairs",),
    added_in="0.1.0",
    changes_results=True,
    symptom="On gloo, broadcast, reduce or all_reduce of a slice such as x[:, 0] overwrites other elements of x.",
    cause="gloo reads and writes consecutive elements from the tensor's first, whatever its strides.",
    remedy="Run the collective on a contiguous copy, and copy the result back when it completes.",
    links=("https://github.com/pytorch/pytorch/issues/192920",),
    relies_on=(Names(_MODULE, "ProcessGroup", "_get_backend"),),
)


def _strided(group: Any, tensors: Any) -> Any:
    """The call's one tensor, if gloo would misread it."""
    tensor = tensors[0] if type(tensors) is list and len(tensors) == 1 else tensors
    if str(getattr(tensor, "layout", "")) != "torch.strided" or tensor.is_contiguous() or group.size() == 1:
        return None
    from safe_modules.fixes.ddp._gloo import is_on_gloo

    return tensor if is_on_gloo(group, tensor) else None


def _run(name: str, original: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not args or (tensor := _strided(group, args[0])) is None:
        return original(group, *args, **kwargs)
    from safe_modules.fixes.ddp._gloo import has_gaps, patched_groups, through_copy

    is_sum = name != "broadcast"
    if has_gaps(tensor):
        STRIDED.repaired(
            f"sent a tensor with strides {tensor.stride()} through a copy, since gloo takes every tensor for contiguous"
        )
    elif group not in patched_groups or (is_sum and group.size() > 2):
        # Ranks that transpose alike are right, and on more than two a copy would change their rounding.
        return original(group, *args, **kwargs)
    is_source = not is_sum and len(args) > 1 and getattr(args[1], "rootRank", args[1]) == group.rank()
    with no_way_back():
        return through_copy(
            tensor,
            lambda copy: original(group, [copy] if type(args[0]) is list else copy, *args[1:], **kwargs),
            not is_source,
        )


# Dynamo knows `dist.all_reduce` by its identity, so the hooks sit below it, on the group's own methods.
for _name in ("allreduce", "reduce", "broadcast"):
    STRIDED.wraps(_MODULE, f"ProcessGroup.{_name}")(functools.partial(_run, _name))


@STRIDED.wraps(
    _MODULE, "_new_process_group_helper", "group_size", "group_rank", "global_ranks_in_group", "backend", "store"
)
def _new_group(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call, create = arguments_of(original, *args, **kwargs), functools.partial(original, *args, **kwargs)
    backend, rank, size = str(call["backend"]).lower(), call["group_rank"], call["group_size"]
    if not ("gloo" in backend or backend == "undefined") or rank is None or not 0 <= rank < size or size == 1:
        return create()
    from safe_modules.fixes.ddp._gloo import create_group

    return create_group(STRIDED.id, create, call["store"], call["group_name"], rank, size)


SCATTER_OP = Fix(
    id="torch.gloo-reduce-scatter-op",
    kinds=("repairs",),
    added_in="0.3.0",
    changes_results=True,
    symptom="On gloo, a reduce-scatter sums whatever its op, so FSDP2 multiplies gradients by the number of ranks.",
    cause="gloo makes it from an all-reduce, to which it does not pass the op.",
    remedy="Make that all-reduce with the op, or for AVG divide its sum, and keep this rank's chunk.",
    links=("https://github.com/pytorch/pytorch/issues/162338",),
    relies_on=(
        Names(_MODULE, "ProcessGroup", "_get_backend"),
        Names(_MODULE, "", "_resolve_process_group"),
        Names(_FUNCTIONAL, "", "_resolve_group_name", gone_in="2.9"),
    ),
)


def _reduce_scatter(original: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 3 or kwargs or group.size() == 1:
        return original(group, *args, **kwargs)
    from safe_modules.fixes.ddp._gloo import is_wrongly_summed, reduce_scatter

    outputs, inputs = (each if isinstance(each, list) else [each] for each in args[:2])
    if not is_wrongly_summed(group, outputs, inputs, getattr(args[2], "reduceOp", None)):
        return original(group, *args, **kwargs)
    SCATTER_OP.repaired(_WITH_ITS_OP)
    with no_way_back():
        return reduce_scatter(group, outputs, inputs, args[2].reduceOp)


for _name in ("_reduce_scatter_base", "reduce_scatter", "reduce_scatter_tensor_coalesced"):
    SCATTER_OP.wraps(_MODULE, f"ProcessGroup.{_name}")(_reduce_scatter)


@SCATTER_OP.wraps(_FUNCTIONAL, "reduce_scatter_tensor", gone_in="2.9", only_in_range=True)
def _functional(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """DTensor's way to it, which goes past the group's Python methods."""
    if is_being_traced():
        return original(*args, **kwargs)
    from safe_modules.fixes.ddp._gloo import is_on_gloo

    call, functional = arguments_of(original, *args, **kwargs), sys.modules[_FUNCTIONAL]
    tensor, op = call["self"], call["reduceOp"].lower()
    if op == "sum":
        return original(*args, **kwargs)
    group = sys.modules[_MODULE]._resolve_process_group(
        functional._resolve_group_name(call["group"], call.get("tag", ""))
    )
    if group.size() == 1 or not is_on_gloo(group, tensor) or tensor.size(call["scatter_dim"]) % group.size():
        return original(*args, **kwargs)
    SCATTER_OP.repaired(_WITH_ITS_OP)
    with no_way_back():
        if op == "avg":
            return original(**call | {"reduceOp": "sum"}) / group.size()
        whole = functional.all_reduce(tensor, op, group)
        return whole.chunk(group.size(), call["scatter_dim"])[group.rank()].contiguous()


@SCATTER_OP.probe
def _is_an_affected_release() -> bool:
    """The fault is in C++, and only a collective on several ranks would show it. Old releases do not change."""
    return release_numbers(sys.modules["torch"].__version__) < (2, 9)
