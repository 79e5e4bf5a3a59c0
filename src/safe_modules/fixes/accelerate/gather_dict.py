from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Hook
from safe_modules.engine.interventions import fire

ID = "accelerate.gather-dict"


def _gather(original: Callable[..., Any], accelerator: Any, /, input_data: Any, use_gather_object: bool = False) -> Any:
    from collections.abc import Mapping

    import torch.distributed as dist

    from safe_modules._data.first_rank import has_peers

    is_shared = accelerator.num_processes > 1 and has_peers()
    if not is_shared or not isinstance(input_data, Mapping) or not (use_gather_object or _has_objects(input_data)):
        return original(accelerator, input_data, use_gather_object)
    from safe_modules._data.columns import join

    shares: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(shares, input_data)  # The very collective that stock makes.
    state = accelerator.gradient_state
    fire(ID, "gathered a dict's values, rather than its keys")
    return join(
        shares, state.remainder if state.end_of_dataloader and state.remainder > 0 else None, accelerator.device
    )


def _has_objects(data: Any) -> bool:
    from accelerate.utils import recursively_apply

    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return True
    return False


FIX = Fix(
    id=ID,
    symptom="gather_for_metrics on a dict that holds strings returns a list of its keys.",
    cause="Anything but tensors goes through gather_object, which flattens each rank's object by iterating over it.",
    remedy="Return a dict, as for tensors and on one rank, with each value gathered and the padding dropped.",
    affected="accelerate 1.7.0 to 1.16.0, at least",
    links=(),
    hooks=(
        Hook(
            "accelerate.accelerator",
            "Accelerator.gather_for_metrics",
            _gather,
            ("self", "input_data", "use_gather_object"),
        ),
    ),
)
