"""Keeps the paths under which earlier releases pickled their classes, for modules that have moved since."""

import sys
from types import ModuleType

from safe_modules import _lazy

_PASSES = {"Pass": "fixes.data._replay", "Progress": "fixes.data._places", "_Skip": "fixes.data._places"}
_SHUFFLE = {"Shuffle": "fixes.data._shared_shuffle"}
_DAMAGE = {"DamagedCheckpoint": "fixes.saves._integrity"}

# A prepared loader, a length-grouped sampler and an error that crosses processes can hold these. Each release has one
# path for each. A module with no classes is the parent of another.
_CLASSES: dict[str, dict[str, str]] = {
    "checkpoint._passes": _PASSES,
    "checkpoint._files": {},
    "checkpoint._files.integrity": _DAMAGE,
    "_training": {},
    "_training.length_groups": _SHUFFLE,
    "_data": {},
    "_data.passes": _PASSES,
    "_data.length_groups": _SHUFFLE,
    "_saves": {},
    "_saves.integrity": _DAMAGE,
}


def register() -> None:
    for name, homes in _CLASSES.items():
        stand_in = sys.modules[f"safe_modules.{name}"] = ModuleType(f"safe_modules.{name}")
        vars(stand_in).update(__getattr__=_lazy.exports("safe_modules", **homes), __path__=[])
