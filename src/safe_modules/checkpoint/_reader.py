"""Reads chosen entries of a distributed checkpoint on one rank, with no communication."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, FileSystemReader, LoadPlan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from safe_modules.checkpoint._shards import Span, boxes


class Reader:
    """Collects requests, then serves them in one pass. Beside the targets, it holds one saved chunk at a time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._storage = FileSystemReader(folder)
        try:
            self._metadata = self._storage.read_metadata()
        except OSError:
            raise
        except Exception as error:
            raise RuntimeError(f"{folder / '.metadata'} is damaged: {error!r}") from error
        self._planner = _Planner()

    def paths(self) -> dict[str, tuple[str | int, ...]]:
        """For each key, where its value stood in the nested state dict that was saved."""
        return self._metadata.planner_data or {}

    def tensor_metadata(self, key: str) -> TensorStorageMetadata | None:
        metadata = self._metadata.state_dict_metadata[key]
        return metadata if isinstance(metadata, TensorStorageMetadata) else None

    def request(self, key: str, target: Tensor | None = None) -> None:
        """Ask for an entry: into `target`, which may be a DTensor, or else as it was saved, on the CPU."""
        metadata = self.tensor_metadata(key)
        if target is None and metadata is not None:
            target = torch.empty(metadata.size, dtype=metadata.properties.dtype, device="cpu")
        self._planner.whole[key] = target

    def request_span(self, key: str, shape: torch.Size, span: Span, target: Tensor) -> None:
        """Ask for a range of a tensor's flattened elements."""
        position = span.offset
        for offsets, sizes in boxes(tuple(shape), span.start, span.stop):
            view = target.view(-1).narrow(0, position, math.prod(sizes)).view(sizes)
            self._planner.boxes.setdefault(key, {})[torch.Size(offsets)] = view
            position += view.numel()

    def read(self) -> dict[str, Any]:
        """Serve the requests so far. Returns the entries that were asked for whole."""
        planner, self._planner = self._planner, _Planner()
        try:
            planner.set_up_planner(planner.whole, self._metadata)
            self._storage.set_up_storage_reader(self._metadata, False)
            self._storage.read_data(planner.create_local_plan(), planner).wait()
        except OSError:
            raise
        except Exception as error:
            raise RuntimeError(f"cannot read the checkpoint in {self.folder}: {error!r}") from error
        return planner.state_dict


class _Planner(DefaultLoadPlanner):
    def __init__(self) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.whole: dict[str, Any] = {}
        self.boxes: dict[str, dict[torch.Size, Tensor]] = {}

    def create_local_plan(self) -> LoadPlan:
        plan = super().create_local_plan()
        for key, views in self.boxes.items():
            chunks = [ChunkStorageMetadata(offsets, view.shape) for offsets, view in views.items()]
            saved: Any = self.metadata.state_dict_metadata[key]  # type: ignore[union-attr]
            plan.items.extend(create_read_items_for_chunk_list(key, saved, chunks))
        return plan

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        if index.fqn in self.boxes:
            return self.boxes[index.fqn][index.offset]  # type: ignore[index]
        return super().lookup_tensor(index)
