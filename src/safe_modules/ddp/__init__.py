"""DDP that survives unused parameters, for one model and without `patch_all()`."""

from typing import TYPE_CHECKING

from safe_modules import _lazy

if TYPE_CHECKING:
    from safe_modules.ddp._drop_in import allow_unused_parameters

__all__ = ["allow_unused_parameters"]

# The fix imports this package in the middle of `import torch`, when most of torch does not exist yet.
__getattr__ = _lazy.exports(__name__, allow_unused_parameters="_drop_in")
