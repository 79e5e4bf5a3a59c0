"""Checkpoint logic that works without `patch_all()`."""

from typing import TYPE_CHECKING

from safe_modules import _lazy

if TYPE_CHECKING:
    from safe_modules.checkpoint._optimizer import load_optimizer

__all__ = ["load_optimizer"]

# It imports torch and FSDP, which checking files does not need.
__getattr__ = _lazy.exports(__name__, load_optimizer="_optimizer")
