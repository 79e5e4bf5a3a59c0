from __future__ import annotations

import _thread
import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import is_being_traced
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import at_steps

FIX = Fix(
    id="torch.autocast-stale-weights",
    kinds=("repairs",),
    added_in="0.2.0",
    changes_results=True,
    symptom="With an autocast region around the training loop, every forward silently uses the first step's weights.",
    cause="Autocast keeps each weight's low-precision copy until the outermost region ends, even across a step.",
    remedy="Drop the copies after an optimizer's step inside a region.",
    links=("https://github.com/X-GenGroup/Flow-Factory/issues/186",),
    relies_on=(Names("torch", "autograd", "_get_sequence_nr"),),
)

_last_steps: dict[int, int] = {}
"""For each thread whose open region has had a step: autograd's count of nodes at that step."""


def _is_inside_a_region() -> bool:
    """Also one that is disabled for the moment, since the copies last as long as the outermost."""
    torch = sys.modules["torch"]
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


@FIX.wraps("torch.amp.autocast_mode", "autocast.__enter__", "self")
def _enter(original: Callable[..., Any], region: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not is_being_traced() and _last_steps and not _is_inside_a_region():
        _last_steps.pop(_thread.get_ident(), None)
    return original(region, *args, **kwargs)


@at_steps(FIX, "post")
def _has_stepped(optimizer: Any, *_: Any) -> None:
    if not _is_inside_a_region():
        return
    torch, thread = sys.modules["torch"], _thread.get_ident()
    # A weight that is cast anew sums its gradients in another order, so a step on an input alone leaves the copies.
    stepped = (each for group in optimizer.param_groups for each in group["params"])
    if not any(isinstance(each, torch.nn.Parameter) and each.dtype == torch.float32 for each in stepped):
        return
    torch.clear_autocast_cache()
    # A region that ends after its step is harmless. The fault shows when a forward follows, and then another step.
    nodes = torch.autograd._get_sequence_nr()
    if _last_steps.get(thread, nodes) != nodes and torch.is_autocast_cache_enabled():
        FIX.repaired("dropped autocast's copies of the weights after each step, since one region spans several")
    _last_steps[thread] = nodes
