"""Fixes for known faults of distributed training in torch, DeepSpeed, accelerate and transformers.

import safe_modules
safe_modules.patch_all()
"""

from __future__ import annotations

from collections.abc import Iterable

from safe_modules import _moved
from safe_modules import fixes as _fixes
from safe_modules.engine.registry import Registry as _Registry
from safe_modules.engine.status import Status as _Status

__all__ = ["__version__", "patch_all", "status", "unpatch_all"]
__version__ = "0.3.0"

_moved.register()
# `importlib.reload` runs this file again in the same namespace, and must not forget what is patched.
_registry: _Registry = globals().get("_registry") or _Registry(
    _fixes.CATALOGUE, _fixes.TESTED_RELEASES, _fixes.COMPANIONS, __version__
)
_Registry.main = _registry


def patch_all(
    only: str | Iterable[str] | None = None, exclude: str | Iterable[str] | None = None, strict: bool = False
) -> _Status:
    """Turn the fixes on, for libraries that are already imported and for those imported later.

    Call it on every rank, before the model is built. Calling it again is harmless; if the selection
    differs, the latest call decides which fixes are on.

    Args:
        only: The fixes to turn on, by default all. Takes ids, a library's name, ``"all"``, or a release of
            ours such as ``"0.1.0"`` for the fixes that it had; in any letter case, as a list or as one string
            split by commas or spaces. Nothing outside ``SAFE_MODULES_ONLY`` is turned on, if that is set.
        exclude: The fixes to leave off, in the same form. ``SAFE_MODULES_DISABLE`` adds to these.
        strict: Raise ``RuntimeError`` when a fix cannot apply to the installed library, instead of
            logging a warning. For a library that is imported later, its ``import`` raises.
            ``SAFE_MODULES_STRICT=1`` does the same.

    Returns:
        The same as :func:`status`.

    Raises:
        ValueError: A name is unknown. Nothing has changed.
    """
    _registry.patch("all" if only is None else only, exclude or (), strict)
    return status()


def unpatch_all() -> None:
    """Turn every fix off and put the libraries' own functions back.

    Where another patcher has since wrapped one of ours, its wrapper stays and ours passes calls through.
    """
    _registry.take_over(set(), strict=False)


def status() -> _Status:
    """Report on every fix. The result prints as a table and iterates as entries with `id`, `state` and `fired`."""
    return _registry.status()
