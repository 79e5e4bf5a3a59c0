"""Keeps the paths under which earlier releases pickled their classes, for modules that have moved since."""

import sys
from types import ModuleType

from safe_modules import _lazy

# A prepared loader, a length-grouped sampler and an error that crosses processes can hold these.
_CLASSES: dict[str, dict[str, str]] = {
    "checkpoint._passes": {"Pass": "_data.replay", "Progress": "_data.places", "_Skip": "_data.places"},
    "checkpoint._files": {},
    "checkpoint._files.integrity": {"DamagedCheckpoint": "_saves.integrity"},
    "_training": {},
    "_training.length_groups": {"Shuffle": "_data.length_groups"},
}


def register() -> None:
    for name, homes in _CLASSES.items():
        stand_in = sys.modules[f"safe_modules.{name}"] = ModuleType(f"safe_modules.{name}")
        vars(stand_in).update(__getattr__=_lazy.exports("safe_modules", **homes), __path__=[])
