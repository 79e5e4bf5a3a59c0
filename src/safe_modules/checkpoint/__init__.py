"""Checkpoint logic that works without `patch_all()`."""

from safe_modules.checkpoint._optimizer import load_optimizer

__all__ = ["load_optimizer"]
