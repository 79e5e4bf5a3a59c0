from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from safe_modules._runtime.events import no_way_back
from safe_modules.engine.fix import Fix
from safe_modules.fixes._shared import (
    ranks_of_accelerator,
)

FIX = Fix(
    id="accelerate.gather-dict",
    kinds=("repairs", "warns"),
    added_in="0.1.0",
    changes_results=True,
    symptom="gather_for_metrics on a dict that holds strings returns a list of its keys.",
    cause="Anything but tensors goes through gather_object, which flattens each rank's object by iterating over it.",
    remedy="Return a dict, as for tensors and on one rank, with each value gathered and the padding dropped.",
    affected="accelerate 1.7.0 to 1.16.0, at least",
    links=("https://github.com/huggingface/accelerate/issues/2188",),
)


@FIX.wraps("accelerate.accelerator", "Accelerator.gather_for_metrics", "self", "input_data", "use_gather_object")
def _gather(
    original: Callable[..., Any],
    accelerator: Any,
    /,
    input_data: Any,
    use_gather_object: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    is_dict_of_objects = isinstance(input_data, Mapping) and (use_gather_object or _has_objects(input_data))
    if args or kwargs or not is_dict_of_objects or not ranks_of_accelerator(accelerator).has_peers:
        return original(accelerator, input_data, use_gather_object, *args, **kwargs)
    import torch.distributed as dist

    from safe_modules._data.columns import join

    state = accelerator.gradient_state
    real_examples = state.remainder if state.end_of_dataloader and state.remainder > 0 else None
    shares: list[Any] = [None] * accelerator.num_processes
    with no_way_back():
        dist.all_gather_object(shares, input_data)  # The very collective that stock makes.
        try:
            joined = join(shares, real_examples, accelerator.device)
        except ValueError as error:
            FIX.warn(f"{error}. It returns only the keys. To get the values, gather a list of the items.", topic="keys")
            return [key for share in shares for key in share][:real_examples]
    FIX.repaired("gather_for_metrics gathered a dict's values, where accelerate returns only its keys")
    return joined


def _has_objects(data: Any) -> bool:
    from accelerate.utils import recursively_apply

    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return True
    return False
