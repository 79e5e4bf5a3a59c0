"""`import safe_modules.patch_all` does what calling `safe_modules.patch_all()` does."""

import sys

from safe_modules import patch_all

patch_all()

# The import system is about to bind this entry as `safe_modules.patch_all`, which has to stay callable.
sys.modules[__name__] = patch_all  # type: ignore[assignment]
