"""Drop-ins that work without `patch_all()`."""

from typing import TYPE_CHECKING

from safe_modules import _lazy
from safe_modules.nn._output_cast import follow_caller_autocast
from safe_modules.nn._tp.plan import HeadSplitError, RankHeads, plan_heads
from safe_modules.nn._zero_linear import ZeroLinear

if TYPE_CHECKING:
    from safe_modules.nn._tp.attention import KVCache, TensorParallelAttention
    from safe_modules.nn._tp.by_hand import align_heads
    from safe_modules.nn._tp.clipping import clip_grad_norm_
    from safe_modules.nn._tp.state import full_state_dict

__all__ = [
    "HeadSplitError",
    "KVCache",
    "RankHeads",
    "TensorParallelAttention",
    "ZeroLinear",
    "align_heads",
    "clip_grad_norm_",
    "follow_caller_autocast",
    "full_state_dict",
    "plan_heads",
]

# These import DTensor, which is slow and which a job on one device never needs.
__getattr__ = _lazy.exports(
    __name__,
    KVCache="_tp.attention",
    TensorParallelAttention="_tp.attention",
    align_heads="_tp.by_hand",
    clip_grad_norm_="_tp.clipping",
    full_state_dict="_tp.state",
)
