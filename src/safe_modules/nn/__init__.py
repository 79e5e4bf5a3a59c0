"""Drop-ins that work without `patch_all()`."""

import importlib
from typing import TYPE_CHECKING, Any

from safe_modules.nn._output_cast import follow_caller_autocast
from safe_modules.nn._tp.plan import HeadSplitError, RankHeads, plan_heads
from safe_modules.nn._zero_linear import ZeroLinear

if TYPE_CHECKING:
    from safe_modules.nn._tp.attention import KVCache, TensorParallelAttention
    from safe_modules.nn._tp.by_hand import align_heads

__all__ = [
    "HeadSplitError",
    "KVCache",
    "RankHeads",
    "TensorParallelAttention",
    "ZeroLinear",
    "align_heads",
    "follow_caller_autocast",
    "plan_heads",
]

# These import DTensor, which is slow and which a job on one device never needs.
_LAZY = {"KVCache": "attention", "TensorParallelAttention": "attention", "align_heads": "by_hand"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}._tp.{_LAZY[name]}"), name)
