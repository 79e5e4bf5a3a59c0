"""Decides when a model prepared by accelerate may return half precision.

torch records whether autocast is on, but not who turned it on. So the regions that accelerate and Trainer
open are marked with their nesting depth, and any region deeper than the last mark is the caller's. All device types
share that depth, so a deeper region that is known to be for another device than the marked one does not count.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import nn

from safe_modules._runtime.functions import is_in_a_subgraph, layers
from safe_modules.engine.upstream import release_numbers

Model = TypeVar("Model", bound=nn.Module)


class _LibraryRegions(threading.local):
    def __init__(self) -> None:
        self.depth = 0
        self.devices: dict[int, str] = {}
        """By depth. Only `patch_all()` sees regions being entered, so for the drop-in alone this stays empty."""


_library = _LibraryRegions()
_answers: dict[tuple[int, bool], deque[tuple[int, bool]]] = {}
"""By model, and by whether it ran with gradients: the latest changes of answer, with autograd's count of nodes then."""
_KEPT_CHANGES = 64
_UNKNOWN = 1 << 30  # The depth in compiled code: deeper than any region that the caller could open.


def follow_caller_autocast(model: Model, accelerator: Any) -> Model:
    """Let one prepared model return half precision inside a `torch.autocast` region that you opened.

    Elsewhere, `accelerator.autocast()` included, its outputs stay float32. Changes `model` in place and
    returns it; a model prepared without mixed precision is left as it is.

    Args:
        model: What `accelerator.prepare` returned.
        accelerator: The one that prepared it. Its own autocast regions are told from yours from now on.

    Raises:
        ValueError: The model has not been prepared, so there is no cast to change yet.
    """
    from accelerate.utils.operations import ConvertOutputsToFp32

    forwards = [vars(module).get(name) for module in model.modules() for name in ("forward", "_old_forward")]
    casts = [layer for each in forwards for layer in layers(each) if isinstance(layer, ConvertOutputsToFp32)]
    if not casts and not _is_prepared(model, accelerator):
        raise ValueError(
            f"this {type(model).__name__} has not been prepared: pass the model that accelerator.prepare returns"
        )
    for cast in casts:
        if type(cast) is ConvertOutputsToFp32:
            # The wrappers around it, such as fp8's, hold it in their closures, where it cannot be replaced.
            cast.__class__ = _following_cast()
    if "autocast" not in vars(accelerator):
        accelerator.autocast = MethodType(_accelerator_autocast, accelerator)
    return model


def _is_prepared(model: nn.Module, accelerator: Any) -> bool:
    known = {part for prepared in accelerator._models for part in prepared.modules()}
    return any(part in known or "_is_accelerate_prepared" in vars(part) for part in model.modules())


@functools.cache
def _following_cast() -> type:
    from accelerate.utils.operations import ConvertOutputsToFp32

    class FollowsCallerAutocast(ConvertOutputsToFp32):
        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            return run_prepared_forward(self, ConvertOutputsToFp32.__call__, args, kwargs)[0]

    return FollowsCallerAutocast


def _accelerator_autocast(accelerator: Any, *args: Any, **kwargs: Any) -> contextlib.AbstractContextManager[Any]:
    return library_region(lambda: type(accelerator).autocast(accelerator, *args, **kwargs))


@contextlib.contextmanager
def library_region(make_region: Callable[[], contextlib.AbstractContextManager[Any]]) -> Iterator[Any]:
    """Enter a context, and mark the autocast region that it opens, if any, as not the caller's.

    It takes a factory because, used as a decorator, it needs a new context for every call.
    """
    outer_mark, outer_depth = _library.depth, _depth()
    with make_region() as value:
        depth = _depth()
        if depth == _UNKNOWN or depth != outer_depth:
            _library.depth = depth
        try:
            yield value
        finally:
            _library.depth = outer_mark


def run_prepared_forward(
    cast: Any, stock_call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, bool]:
    """Run accelerate's `ConvertOutputsToFp32` object. Returns the outputs, and whether any stayed in half precision."""
    if torch.compiler.is_compiling() and not _traced_code_may_mark():
        return stock_call(cast, *args, **kwargs), False
    in_callers_region = _in_callers_region(cast)
    outer_mark = _library.depth
    _library.depth = _depth() + 1  # accelerate's region around the forward, in which other prepared models may run.
    try:
        if not in_callers_region:
            return stock_call(cast, *args, **kwargs), False
        outputs = cast.model_forward(*args, **kwargs)
    finally:
        _library.depth = outer_mark
    return _upcast_unless_autocast(outputs)


def _traced_code_may_mark() -> bool:
    """Before torch 2.13, dynamo lets nothing be changed inside a checkpoint, even if it is changed back."""
    return release_numbers(torch.__version__) >= (2, 13) or not is_in_a_subgraph()


def note_region(region: torch.autocast) -> None:
    """Call it when an autocast region has just been entered."""
    if not torch.compiler.is_compiling():
        _library.devices[_depth()] = region.device


def _in_callers_region(cast: Any) -> bool:
    if not (torch._C._is_any_autocast_enabled() or torch.is_autocast_enabled("mps")):
        return False
    return _same_when_recomputed(id(cast), _library.depth == 0 or _has_region_inside_the_librarys())


def _has_region_inside_the_librarys() -> bool:
    if (depth := _depth()) == _UNKNOWN:
        return False  # Dynamo cannot guard on the depth, so compiled code keeps float32 here.
    device = _library.devices.get(_library.depth)
    return any(_library.devices.get(inner, device) == device for inner in range(_library.depth + 1, depth + 1))


def _same_when_recomputed(model_id: int, answer: bool) -> bool:
    """In backward, checkpointing reopens the forward's region without its mark, and needs the forward's dtypes."""
    if torch._C._current_graph_task_id() != -1:
        changes = _answers.get((model_id, torch.is_grad_enabled())) or [(0, False)]
        # The node that asks for the recomputation was made by the same checkpointed call.
        node = torch._C._current_autograd_node()
        earlier = [was for since, was in changes if node is not None and since <= node._sequence_nr()]
        return earlier[-1] if earlier else changes[-1][1]
    nodes = torch.autograd._get_sequence_nr()
    _note_answer((model_id, torch.is_grad_enabled()), nodes, answer)
    # Reentrant checkpointing runs its forward inside an autograd function, where forward-mode gradients are off.
    if not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
        _note_answer((model_id, True), nodes - 1, answer)  # That function's node exists already.
    return answer


def _note_answer(key: tuple[int, bool], nodes: int, answer: bool) -> None:
    changes = _answers.setdefault(key, deque(maxlen=_KEPT_CHANGES))
    if not changes or changes[-1][1] != answer:
        changes.append((nodes, answer))


# `torch.compiler.assume_constant_result`, without the second that importing dynamo takes.
_same_when_recomputed._dynamo_marked_constant = True  # type: ignore[attr-defined]
_traced_code_may_mark._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _upcast_unless_autocast(outputs: Any) -> tuple[Any, bool]:
    from accelerate.utils import convert_to_fp32, recursively_apply

    kept = []

    def convert(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and _is_autocast_to(value.device.type, value.dtype):
            kept.append(True)
            return value
        return convert_to_fp32(value)

    return recursively_apply(convert, outputs, test_type=lambda value: hasattr(value, "dtype")), bool(kept)


def _is_autocast_to(device: str, dtype: torch.dtype) -> bool:
    return device != "meta" and torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == dtype


def _depth() -> int:
    if torch.compiler.is_compiling():
        return _UNKNOWN
    depth = torch.autocast_increment_nesting() - 1  # torch has no getter.
    torch.autocast_decrement_nesting()
    return depth
