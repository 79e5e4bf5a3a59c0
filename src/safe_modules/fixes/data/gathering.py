"""Results that are gathered for metrics: each example once, in the dataset's order."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from safe_modules._runtime.events import no_way_back
from safe_modules._runtime.state import Attachment, Slot, shadowed
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import ranks_of_accelerator

DICTS = Fix(
    id="accelerate.gather-dict",
    kinds=("repairs", "warns"),
    added_in="0.1.0",
    changes_results=True,
    symptom="gather_for_metrics on a dict that holds strings returns a list of its keys.",
    cause="Anything but tensors goes through gather_object, which flattens each rank's object by iterating over it.",
    remedy="Return a dict, as for tensors and on one rank, with each value gathered and the padding dropped.",
    links=("https://github.com/huggingface/accelerate/issues/2188",),
)


@DICTS.wraps("accelerate.accelerator", "Accelerator.gather_for_metrics", "self", "input_data", "use_gather_object")
def _gather_dicts(
    original: Callable[..., Any],
    accelerator: Any,
    /,
    input_data: Any,
    use_gather_object: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    is_dict_of_objects = isinstance(input_data, Mapping) and (use_gather_object or _has_objects(input_data))
    if args or kwargs or not is_dict_of_objects or not ranks_of_accelerator(accelerator).has_peers:
        return original(accelerator, input_data, use_gather_object, *args, **kwargs)
    import torch.distributed as dist

    from safe_modules.fixes.data._columns import join

    state = accelerator.gradient_state
    real_examples = state.remainder if state.end_of_dataloader and state.remainder > 0 else None
    shares: list[Any] = [None] * accelerator.num_processes
    with no_way_back():
        dist.all_gather_object(shares, input_data)  # The very collective that stock makes.
        try:
            joined = join(shares, real_examples, accelerator.device)
        except ValueError as error:
            DICTS.warn(
                f"{error}. It returns only the keys. To get the values, gather a list of the items.", topic="keys"
            )
            return [key for share in shares for key in share][:real_examples]
    DICTS.repaired("gather_for_metrics gathered a dict's values, where accelerate returns only its keys")
    return joined


def _has_objects(data: Any) -> bool:
    from accelerate.utils import recursively_apply

    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return True
    return False


_LOADERS = "accelerate.data_loader"

PADDING = Fix(
    id="accelerate.stream-padding",
    kinds=("repairs", "warns"),
    added_in="0.2.0",
    changes_results=True,
    symptom="When every rank reads a stream, the rows that pad its last batch silently reach the metrics.",
    cause="gather_for_metrics drops them by the dataset's length, and a stream has none.",
    remedy="Count the rows as they are read, and tell the loader how many of its last batch are real.",
    links=("https://github.com/huggingface/accelerate/issues/3013",),
    relies_on=(
        Names(_LOADERS, "IterableDatasetShard", "dataset batch_size drop_last num_processes split_batches"),
        Names(_LOADERS, "DataLoaderStateMixin", "remainder? end_of_dataloader?"),
    ),
)


class _RealRows(list[Any]):
    """Holds one array, with the real rows of each worker's last batch, or 0 if that is not padded."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        from multiprocessing.context import get_spawning_popen

        return list, (list(self) if get_spawning_popen() else [],)  # Shared memory goes only to a new process.


_real_rows: Attachment[list[Any]] = Attachment("real_rows")
_stocks_remainder: Slot[int] = Slot("remainder")


def _rows_of(loader: Any) -> Any:
    stream = getattr(loader, "dataset", None)
    is_padded = isinstance(stream, sys.modules[_LOADERS].IterableDatasetShard)
    return (_real_rows.get(stream) or [[]])[0] if is_padded else []


@PADDING.wraps(_LOADERS, "DataLoaderAdapter.__init__", "self", "dataset")
def _init(original: Callable[..., None], loader: Any, /, dataset: Any, *args: Any, **kwargs: Any) -> None:
    is_padded = isinstance(dataset, sys.modules[_LOADERS].IterableDatasetShard) and not dataset.drop_last
    if is_padded and not _real_rows.get(dataset):
        from multiprocessing.sharedctypes import RawArray

        workers = kwargs.get("num_workers")
        _real_rows.set(dataset, _RealRows([RawArray("q", workers) if workers else [0]]))
    original(loader, dataset, *args, **kwargs)


class _Counted:
    def __init__(self, stream: Any, rows: Any) -> None:
        self._stream, self._rows = stream, rows

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream.dataset, name)

    def __iter__(self) -> Iterator[Any]:
        stream, count = self._stream, 0
        for example in stream.dataset:
            count += 1
            yield example
        worker = sys.modules["torch"].utils.data.get_worker_info()
        if (slot := worker.id if worker else 0) < len(self._rows):
            self._rows[slot] = count % (stream.batch_size * (1 if stream.split_batches else stream.num_processes))


@PADDING.wraps(_LOADERS, "IterableDatasetShard.__iter__")
def _iter(original: Callable[..., Any], stream: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (rows := _real_rows.get(stream)):
        return original(stream, *args, **kwargs)
    counting = copy.copy(stream)
    counting.dataset = _Counted(stream, rows[0])
    return original(counting, *args, **kwargs)


@PADDING.wraps(_LOADERS, "DataLoaderAdapter._update_state_dict")
def _before_a_batch(original: Callable[..., None], loader: Any, /, *args: Any, **kwargs: Any) -> None:
    """It is the one call between the loader's finding its end, and handing out its last batch."""
    if loader.end_of_dataloader and len(rows := _rows_of(loader)) == 1 and rows[0]:
        _stocks_remainder.set(loader, loader.remainder)
        loader.remainder = rows[0]
    original(loader, *args, **kwargs)


@PADDING.wraps("accelerate.accelerator", "Accelerator.gather_for_metrics", "self", "input_data", outermost=True)
def _gather_without_padding(
    original: Callable[..., Any], accelerator: Any, /, input_data: Any, *args: Any, **kwargs: Any
) -> Any:
    loader = accelerator.gradient_state.active_dataloader
    if loader is None or not loader.end_of_dataloader or not any(rows := _rows_of(loader)):
        return original(accelerator, input_data, *args, **kwargs)
    if len(rows) == 1 and _has_a_row_each(input_data, loader.batch_size):
        PADDING.repaired("left the rows that pad a stream's last batch out of the metrics")
        return original(accelerator, input_data, *args, **kwargs)
    if len(rows) > 1:
        PADDING.warn(
            "each worker has padded its last batch of this stream, and those rows reach the metrics. Evaluate with at "
            "most one worker, or with dispatch_batches=True."
        )
    ours, loader.remainder = loader.remainder, _stocks_remainder.get(loader) or -1
    try:
        return original(accelerator, input_data, *args, **kwargs)
    finally:
        loader.remainder = ours


def _has_a_row_each(data: Any, examples: int) -> bool:
    """Of anything else, such as several samples for each example, the first rows are not the real ones."""
    from accelerate.utils import recursively_apply

    shapes: list[Any] = []
    recursively_apply(lambda tensor: shapes.append(tensor.shape[:1]), data)
    if shapes:
        return all(shape == (examples,) for shape in shapes)
    return isinstance(data, list | tuple) and len(data) == examples


ORDER = Fix(
    id="transformers.predict-order",
    kinds=("repairs",),
    added_in="0.1.0",
    changes_results=True,
    symptom="With length grouping, Trainer.predict returns its rows shuffled.",
    cause="The test loader uses the grouping sampler too, and nothing undoes its permutation.",
    remedy="Predict in the dataset's order.",
    links=("https://github.com/huggingface/transformers/pull/33514",),
    relies_on=(Names("transformers.trainer", "Trainer", "_get_eval_sampler"),),
)


@ORDER.wraps("transformers.trainer", "Trainer.get_test_dataloader")
def _get_test_dataloader(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    from torch.utils.data import SequentialSampler
    from transformers.trainer_pt_utils import LengthGroupedSampler

    choose = trainer._get_eval_sampler

    def in_order(dataset: Any, *others: Any, **options: Any) -> Any:
        if not isinstance(sampler := choose(dataset, *others, **options), LengthGroupedSampler):
            return sampler
        ORDER.repaired("predicted in the dataset's order, rather than grouped by length")
        return SequentialSampler(dataset)

    with shadowed(trainer, "_get_eval_sampler", in_order):
        return original(trainer, *args, **kwargs)
