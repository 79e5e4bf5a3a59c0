from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import Fix, Names

_MODULE, _SHUFFLE = "datasets.iterable_dataset", "BufferShuffledExamplesIterable"

FIX = Fix(
    id="datasets.shuffle-buffer",
    kinds=("repairs", "refuses", "warns"),
    added_in="0.2.0",
    changes_results=True,
    symptom="At each resume from its state_dict, a shuffled stream silently loses the examples in its shuffle buffer.",
    cause="The state is the position of the reader, which is a buffer ahead of the training.",
    remedy="Also save an earlier position, from which reading a few buffers' worth rebuilds the buffer exactly.",
    links=(
        "https://github.com/huggingface/datasets/issues/7901",
        "https://github.com/huggingface/datasets/issues/8408",
    ),
    relies_on=(
        Names(_MODULE, _SHUFFLE, "ex_iterable buffer_size generator _state_dict _original_state_dict?"),
        Names(_MODULE, "IterableDataset", "_ex_iterable _starting_state_dict"),
    ),
)

_is_a_workers: Slot[bool] = Slot("is_a_workers")


@FIX.wraps(_MODULE, f"{_SHUFFLE}._init_state_dict")
def _init_state(original: Callable[..., Any], shuffle: Any, /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules.fixes.data._shuffle_buffer import add_record

    add_record(shuffle, state := original(shuffle, *args, **kwargs))
    return state


@FIX.wraps(_MODULE, f"{_SHUFFLE}.load_state_dict", "self", "state_dict")
def _load_state(original: Callable[..., Any], shuffle: Any, /, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    from safe_modules.fixes.data._shuffle_buffer import loses_nothing

    if loses_nothing(shuffle, state_dict):
        shuffle._original_state_dict = state_dict  # Or it would warn that the buffer is lost.
    return original(shuffle, state_dict, *args, **kwargs)


@FIX.wraps(_MODULE, f"{_SHUFFLE}.__iter__")
def _iter(original: Callable[..., Any], shuffle: Any, /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules.fixes.data._shuffle_buffer import follow

    return follow(shuffle, lambda twin: original(twin, *args, **kwargs), False, FIX)


@FIX.wraps(_MODULE, f"{_SHUFFLE}._iter_arrow", new_in="5.2.0")
def _iter_arrow(original: Callable[..., Any], shuffle: Any, /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules.fixes.data._shuffle_buffer import follow

    return follow(shuffle, lambda twin: original(twin, *args, **kwargs), True, FIX)


@FIX.wraps(_MODULE, "IterableDataset.state_dict")
def _state_dict(original: Callable[..., Any], stream: Any, /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules.fixes.data._shuffle_buffer import with_records_on_top

    return with_records_on_top(original(stream, *args, **kwargs))


@FIX.wraps(_MODULE, "IterableDataset._iter_pytorch")
def _iter_in_a_worker(original: Callable[..., Any], stream: Any, /, *args: Any, **kwargs: Any) -> Any:
    _is_a_workers.set(stream, True)
    return original(stream, *args, **kwargs)


@FIX.wraps(_MODULE, "IterableDataset._prepare_ex_iterable_for_iteration")
def _prepare(original: Callable[..., Any], stream: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Not at the load, after which the stream may go to a worker that is not patched."""
    from safe_modules.fixes.data._shuffle_buffer import with_records_in_place

    loaded, is_a_workers = stream._starting_state_dict, _is_a_workers.pop(stream)
    if not loaded or not _shuffles(stream._ex_iterable):
        return original(stream, *args, **kwargs)
    in_place = with_records_in_place(loaded)
    # A worker loads its state next, into its own shards. It need not fit all of them, and datasets 5 then raises.
    stream._starting_state_dict = None if is_a_workers else in_place
    try:
        return original(stream, *args, **kwargs)
    finally:
        stream._starting_state_dict = in_place if is_a_workers else loaded


def _shuffles(stage: Any) -> bool:
    sources = [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", ())
    return type(stage).__name__ == _SHUFFLE or any(map(_shuffles, sources))
