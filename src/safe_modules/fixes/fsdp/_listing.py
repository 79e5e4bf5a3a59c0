"""Makes a gathered FSDP2 module list its shards, from a step until its next forward.

It would list its copies, on which an update by `parameters()` raises, or is lost. Its attributes are still the copies,
so a script can go on reading a whole weight or calling a layer, also on one rank alone.
"""

from __future__ import annotations

import weakref
from typing import Any

from safe_modules._probes.models import fsdp2_places
from safe_modules._runtime.state import Slot

_listed: Slot[list[tuple[weakref.ref[Any], str, bool]]] = Slot("listed")
"""For each unit: the modules and names under which a shard is listed, and its `requires_grad` then."""


def list_the_shards(unit: Any) -> None:
    listed = _listed.ensure(unit, list)
    for each in unit.fsdp_params:
        for module, name in fsdp2_places(each):
            if name in module._parameters and name not in vars(module):
                vars(module)[name], module._parameters[name] = module._parameters[name], each.sharded_param
                listed.append((weakref.ref(module), name, each.sharded_param.requires_grad))


def list_the_copies_again(unit: Any) -> None:
    for reference, name, required_grad in _listed.pop(unit) or ():
        if (module := reference()) is not None and name in vars(module):
            shard, module._parameters[name] = module._parameters[name], vars(module).pop(name)
            if shard.requires_grad != required_grad:  # As a GAN's loop sets it, through `parameters()`.
                module._parameters[name].requires_grad_(shard.requires_grad)


def list_all_copies_again() -> None:
    for unit, _ in _listed.items():
        list_the_copies_again(unit)
