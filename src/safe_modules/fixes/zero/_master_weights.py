"""Carries weights that were loaded into a model over to ZeRO's master copy, which each step writes over the model.

Only the values that differ from the rounded master are taken, and only when the master is next used. So a script
that loads other weights to evaluate them, and then the old ones again, keeps the master's low bits.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor


def groups_of(optimizer: Any) -> list[list[Any]]:
    """Those of ZeRO-1, ZeRO-2 and the bf16 optimizer. Other optimizers have none."""
    return getattr(optimizer, "bit16_groups", None) or getattr(optimizer, "bf16_groups", [])


class Load(NamedTuple):
    parameter: Any
    checksum: Tensor
    """Of the master at the load. DeepSpeed's setters write through `.data`, so no version counter shows them."""

    @classmethod
    def of(cls, parameter: Any) -> Load:
        return cls(parameter, parameter._hp_mapping.hp_fragment.detach().sum(dtype=torch.float64))

    def is_the_last_write(self) -> bool:
        return self.checksum.equal(self.of(self.parameter).checksum)


def adopt(loads: list[Load]) -> bool:
    """Returns whether any of this rank's master weights has changed."""
    parameters = [each.parameter for each in loads if each.is_the_last_write()]
    return sum(_merge(each, each._hp_mapping.hp_fragment) for each in parameters) > 0


def merged(optimizer: Any, loads: dict[int, Load], partitions: list[Tensor]) -> list[Tensor]:
    """For a checkpoint: copies of the master's partitions, as the next step would find them."""
    copies = []
    for group, partition in zip(groups_of(optimizer), partitions, strict=True):
        mine = [each for each in group if id(each) in loads and loads[id(each)].is_the_last_write()]
        copies.append(partition.detach().clone().requires_grad_(partition.requires_grad) if mine else partition)
        for parameter in mine:
            where = parameter._hp_mapping.hp_fragment_address
            _merge(parameter, copies[-1].narrow(0, where.start, where.numel))
    return copies


@torch.no_grad()
def _merge(parameter: Any, master: Tensor) -> bool:
    where = parameter._hp_mapping.lp_fragment_address
    values = parameter.flatten().narrow(0, where.start, where.numel).to(master.device)
    differs = values != master.to(values.dtype)
    master.data.copy_(torch.where(differs, values.to(master.dtype), master))
    return bool(differs.any())
