"""Drop-ins that work without `patch_all()`."""

from safe_modules.nn._output_cast import follow_caller_autocast
from safe_modules.nn._zero_linear import ZeroLinear

__all__ = ["ZeroLinear", "follow_caller_autocast"]
