"""Lets `torch.load(weights_only=True)` rebuild FSDP1's sharded tensors, and nothing more."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pickle import UnpicklingError
from typing import Any

import torch
from torch import nn
from torch.distributed._shard.api import load_with_process_group
from torch.distributed._shard.metadata import ShardMetadata
from torch.distributed._shard.sharded_tensor import Shard, ShardedTensor, ShardedTensorMetadata, TensorProperties
from torch.distributed._shard.sharded_tensor.metadata import MEM_FORMAT_ENCODING
from torch.distributed._shard.sharding_spec import ChunkShardingSpec, EnumerableShardingSpec
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.remote_device import _remote_device

_CLASSES = (
    ChunkShardingSpec,
    EnumerableShardingSpec,
    MEM_FORMAT_ENCODING,
    Shard,
    ShardedTensor,
    ShardedTensor.ProcessGroupState,
    ShardedTensorMetadata,
    ShardMetadata,
    TensorProperties,
    _remote_device,
)


@contextlib.contextmanager
def sharded_tensors_allowed(model: nn.Module, on_use: Callable[[], None]) -> Iterator[None]:
    def nested_class(owner: Any, name: str) -> type:
        """Pickle reaches a nested class through `getattr`, which would give a file any attribute of anything."""
        if owner is not ShardedTensor or name != "ProcessGroupState":
            raise UnpicklingError(f"a checkpoint may not look up the attribute {name!r}")
        on_use()
        return ShardedTensor.ProcessGroupState

    # Leaving `safe_globals` would also remove what the user has allowed.
    allowed = torch.serialization.get_safe_globals()
    wanted: list[Any] = [kind for kind in _CLASSES if kind not in allowed]
    if getattr not in allowed:
        wanted.append((nested_class, "builtins.getattr"))
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.serialization.safe_globals(wanted))
        root = next((module for module in model.modules() if isinstance(module, FullyShardedDataParallel)), None)
        # Under hybrid sharding, the tensors were saved over a smaller group than the one that unpickling assumes.
        if root is not None and torch.distributed._shard.api._CURRENT_PROCESS_GROUP is None:
            stack.enter_context(load_with_process_group(root.process_group))
        yield
