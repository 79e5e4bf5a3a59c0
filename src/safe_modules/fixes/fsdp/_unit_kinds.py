"""The same few operations on a unit of FSDP1 and on one of FSDP2."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safe_modules.fixes.fsdp import _freezing


class Fsdp1:
    """What is done to a `FlatParamHandle`."""

    CURE = "Update the parameters themselves, in place under torch.no_grad(), and not their .data."

    @staticmethod
    def group(handle: Any) -> Any:
        return handle.process_group

    @staticmethod
    def is_gathered(handle: Any) -> bool:
        # Inside `summon_full_params`, or while its views are skipped, an update goes to the gathered copy.
        shows_shards = handle.is_sharded(handle.flat_param) and not handle._skipped_use_sharded_views
        # With `rank0_only`, the other ranks show their shards inside the block too.
        return shows_shards and not handle.needs_unshard() and handle._training_state.name != "SUMMON_FULL_PARAMS"

    @staticmethod
    def shards(handle: Any) -> list[Tensor] | None:
        """A parameter whose `.data` was replaced is written back to the flat one only in the next forward."""
        flat = handle.flat_param
        if not flat._params:
            return [flat._local_shard]
        return list(flat._params) if handle.is_sharded(flat) and not handle._skipped_use_sharded_views else None

    @staticmethod
    def holders(handle: Any) -> list[Tensor]:
        return [handle.flat_param, handle.flat_param._local_shard, *(handle.flat_param._params or ())]

    @staticmethod
    def reshard(handle: Any) -> None:
        handle._free_unsharded_flat_param()

    @staticmethod
    def count_writes_to_empty_shards(handle: Any) -> None:
        """FSDP1 makes them anew in each forward. Made in inference mode, they would count no write in that mode."""
        with torch.inference_mode(False):
            for each in handle.flat_param._params or ():
                if each.is_inference() and not each.numel():
                    each.data = torch.empty(0, dtype=each.dtype, device=each.device)


class Fsdp2:
    """What is done to an `FSDPParamGroup`."""

    CURE = "Call reshard() on that module before you update it."

    @staticmethod
    def group(unit: Any) -> Any:
        return getattr(unit.mesh_info, "shard_process_group", None)

    @staticmethod
    def is_gathered(unit: Any) -> bool:
        return not unit.is_sharded and unit._all_gather_result is None and unit._training_state.name == "IDLE"

    @staticmethod
    def shards(unit: Any) -> list[Tensor]:
        return [each.sharded_param for each in unit.fsdp_params]

    @staticmethod
    def holders(unit: Any) -> list[Tensor]:
        shards = Fsdp2.shards(unit)
        return [*shards, *(getattr(each, "_local_tensor", each) for each in shards)]

    @staticmethod
    def copies(unit: Any) -> list[Tensor]:
        return [each.unsharded_param for each in unit.fsdp_params]

    @staticmethod
    def reshard(unit: Any) -> None:
        _freezing.reshard(unit)
