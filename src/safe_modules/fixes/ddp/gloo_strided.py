from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import no_way_back
from safe_modules.engine.fix import Fix, Names, arguments_of

_MODULE = "torch.distributed.distributed_c10d"

FIX = Fix(
    id="torch.gloo-strided",
    kinds=("repairs",),
    added_in="0.1.0",
    changes_results=True,
    symptom="On gloo, broadcast, reduce or all_reduce of a slice such as x[:, 0] overwrites other elements of x.",
    cause="gloo reads and writes consecutive elements from the tensor's first, whatever its strides.",
    remedy="Run the collective on a contiguous copy, and copy the result back when it completes.",
    affected="torch 2.13",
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
        FIX.repaired(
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
    FIX.wraps(_MODULE, f"ProcessGroup.{_name}")(functools.partial(_run, _name))


@FIX.wraps(
    _MODULE, "_new_process_group_helper", "group_size", "group_rank", "global_ranks_in_group", "backend", "store"
)
def _new_group(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call, create = arguments_of(original, *args, **kwargs), functools.partial(original, *args, **kwargs)
    backend, rank, size = str(call["backend"]).lower(), call["group_rank"], call["group_size"]
    if not ("gloo" in backend or backend == "undefined") or rank is None or not 0 <= rank < size or size == 1:
        return create()
    from safe_modules.fixes.ddp._gloo import create_group

    return create_group(FIX.id, create, call["store"], call["group_name"], rank, size)
