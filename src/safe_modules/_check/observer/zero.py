"""Which parameters lie in each of the flat tensors that DeepSpeed gives to the optimizer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from safe_modules._check.records import Ranks, Span
from safe_modules._check.tensors import local
from safe_modules._probes.models import alone, ranks_of, zero3_share


class Fragment(NamedTuple):
    parameter: Tensor
    span: Span
    offset: int
    """In the flat tensor."""

    team: Ranks

    def within(self, flat: Tensor) -> Tensor:
        return local(flat).flatten()[self.offset : self.offset + self.span.stop - self.span.start]


def fragments(engine: Any, flat: Tensor) -> Iterator[Fragment]:
    zero = engine.optimizer
    if hasattr(zero, "fp32_partitioned_groups_flat"):  # Stage 3.
        offset = 0
        for parameter in _group_of(flat, zero.fp32_partitioned_groups_flat, zero.fp16_groups):
            yield Fragment(parameter, Span(*zero3_share(parameter)), offset, ranks_of(parameter.ds_process_group))
            offset += parameter.ds_tensor.ds_numel
    elif hasattr(zero, "real_dp_process_group"):  # Stages 1 and 2, and the optimizer for bfloat16.
        partitions = getattr(zero, "single_partition_of_fp32_groups", None) or zero.fp32_groups_flat_partition
        for parameter in _group_of(flat, partitions, getattr(zero, "bit16_groups", None) or zero.bf16_groups):
            if (mapping := parameter._hp_mapping) is not None:
                own, team = mapping.lp_fragment_address, ranks_of(zero.real_dp_process_group[mapping.param_group_index])
                yield Fragment(
                    parameter, Span(own.start, own.start + own.numel), mapping.hp_fragment_address.start, team
                )
    elif hasattr(zero, "fp32_groups_flat"):  # Half precision without ZeRO, fused.
        offset = 0
        for parameter in _group_of(flat, zero.fp32_groups_flat, zero.fp16_groups):
            yield Fragment(parameter, Span(0, parameter.numel()), offset, alone())
            offset += parameter.numel()
    elif hasattr(zero, "fp32_groups"):  # The same, unfused.
        for masters, group in zip(zero.fp32_groups, zero.fp16_groups, strict=True):
            for parameter in _group_of(flat, masters, [[each] for each in group]):
                yield Fragment(parameter, Span(0, parameter.numel()), 0, alone())


def trained_by(engine: Any) -> list[Tensor]:
    names = ("fp16_groups", "bit16_groups", "bf16_groups")
    return [each for name in names for group in getattr(engine.optimizer, name, ()) for each in group]


def _group_of(flat: Tensor, flats: list[Tensor], groups: list[list[Any]]) -> list[Any]:
    return next((group for each, group in zip(flats, groups, strict=True) if each is flat), [])
