"""DDP that survives unused parameters, for one model and without `patch_all()`."""

from safe_modules.ddp._drop_in import allow_unused_parameters

__all__ = ["allow_unused_parameters"]
