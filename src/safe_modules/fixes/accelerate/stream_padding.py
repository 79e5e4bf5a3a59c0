from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator
from typing import Any

from safe_modules._runtime.state import CopiedSlot
from safe_modules.engine.fix import Fix, Names

_LOADERS = "accelerate.data_loader"

FIX = Fix(
    id="accelerate.stream-padding",
    kinds=("repairs", "warns"),
    added_in="0.2.0",
    changes_results=True,
    symptom="When every rank reads a stream, the rows that pad its last batch silently reach the metrics.",
    cause="gather_for_metrics drops them by the dataset's length, and a stream has none.",
    remedy="Count the rows as they are read, and tell the loader how many of its last batch are real.",
    affected="accelerate 1.7.0 to 1.16.0, at least",
    links=("https://github.com/huggingface/accelerate/issues/3013",),
    relies_on=(
        Names(_LOADERS, "IterableDatasetShard", "dataset batch_size drop_last num_processes split_batches"),
        Names(_LOADERS, "DataLoaderStateMixin", "remainder end_of_dataloader"),
    ),
)

_real_rows: CopiedSlot[Any] = CopiedSlot("real_rows")
"""For each worker, in memory that they share: the real rows of its last batch, or 0 if that is not padded."""


def _padded_stream(loader: Any) -> Any:
    stream = getattr(loader, "dataset", None)
    return stream if isinstance(stream, sys.modules[_LOADERS].IterableDatasetShard) and not stream.drop_last else None


@FIX.wraps(_LOADERS, "DataLoaderAdapter.__init__")
def _init(original: Callable[..., None], loader: Any, /, *args: Any, **kwargs: Any) -> None:
    original(loader, *args, **kwargs)
    if (stream := _padded_stream(loader)) is not None and _real_rows.get(stream) is None:
        rows = sys.modules["torch"].zeros(max(1, loader.num_workers), dtype=int, device="cpu")
        _real_rows.set(stream, rows.share_memory_() if loader.num_workers else rows)


class _Counted:
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream.dataset, name)

    def __iter__(self) -> Iterator[Any]:
        stream, count = self._stream, 0
        for example in stream.dataset:
            count += 1
            yield example
        rows, worker = _real_rows.get(stream), sys.modules["torch"].utils.data.get_worker_info()
        if rows is not None and (slot := worker.id if worker else 0) < len(rows):
            rows[slot] = count % (stream.batch_size * (1 if stream.split_batches else stream.num_processes))


@FIX.wraps(_LOADERS, "IterableDatasetShard.__iter__")
def _iter(original: Callable[..., Any], stream: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _real_rows.get(stream) is None:
        return original(stream, *args, **kwargs)
    counting = copy.copy(stream)
    counting.dataset = _Counted(stream)
    return original(counting, *args, **kwargs)


@FIX.wraps("accelerate.accelerator", "Accelerator.gather_for_metrics", outermost=True)
def _gather_for_metrics(original: Callable[..., Any], accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
    loader = accelerator.gradient_state.active_dataloader
    stream = _padded_stream(loader)
    if stream is not None and loader.end_of_dataloader and (rows := _real_rows.get(stream)) is not None and rows.any():
        if len(rows) > 1:
            FIX.warn(
                "each worker has padded its last batch of this stream, and those rows reach the metrics. Evaluate with "
                "at most one worker, or with dispatch_batches=True."
            )
        elif loader.remainder != int(rows):
            loader.remainder = int(rows)
            FIX.repaired("left the rows that pad a stream's last batch out of the metrics")
    return original(accelerator, *args, **kwargs)
