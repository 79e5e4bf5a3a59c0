"""Observes whether a model's loss uses `num_items_in_batch`, which no signature can tell.

The count is watched at two levels. Python's calls are seen first, and say the most: they tell a move from a use.
Whatever passes them by, as `torch.tensor(count)`, TorchScript and C++ extensions do, is met at dispatch.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from safe_modules._runtime.functions import home_of, is_in_a_subgraph, layers

# What wrappers do to every input on its way in. Anything else counts as a use, which leaves the loss as it is.
_MOVES = ("to", "cpu", "cuda", "contiguous", "clone", "detach", "float", "half", "bfloat16", "requires_grad_")
_QUESTIONS = ("__get__", "__hash__", "__repr__", "dim", "is_contiguous", "is_floating_point", "numel", "size")


class Usage:
    happened = False


class WatchedCount(Tensor):
    """Hands every operation the plain tensor, so that the results, and a compiled graph, are those of stock."""

    plain: Tensor
    usage: Usage

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_the_compiler_looking():
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))
        usages: list[Usage] = []
        result = function(*_unwrap(args, usages), **{k: _unwrap(v, usages) for k, v in (kwargs or {}).items()})
        name = getattr(function, "__name__", "")
        if name in _MOVES and isinstance(args[0], cls):
            return args[0] if result is args[0].plain else _watching(result, args[0].usage)
        if isinstance(result, Tensor) or name not in _QUESTIONS:
            for usage in () if torch.compiler.is_dynamo_compiling() and _note_in_a_subgraph() else usages:
                usage.happened = True
        return result


def _note_in_a_subgraph() -> bool:
    """No use can be noted from there. So every later count is taken as used: any model may run this compiled code."""
    Usage.happened |= (is_inside := is_in_a_subgraph())
    return is_inside


_note_in_a_subgraph._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _unwrap(value: Any, usages: list[Usage]) -> Any:
    if isinstance(value, WatchedCount):
        usages.append(value.usage)
        return value.plain
    return type(value)(_unwrap(item, usages) for item in value) if type(value) in (list, tuple) else value


def _is_the_compiler_looking() -> bool:
    """Dynamo examines a real input while it compiles. What the traced code does is replayed on every call."""
    return not torch.compiler.is_dynamo_compiling() and torch._guards.CompileContext.try_get() is not None


class _Dispatching(WatchedCount):
    """torch decides as it creates a tensor whether dispatch goes through Python, and then asks the instance.

    Dynamo takes no class with this method for a plain tensor, and would compile other graphs than on stock. So a
    count is only created as one of these.
    """

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        usages: list[Usage] = []
        result = operator(*_unwrap(args, usages), **{k: _unwrap(v, usages) for k, v in (kwargs or {}).items()})
        for usage in usages if not _is_the_compiler_looking() else ():
            usage.happened = True
        return result


def _watching(count: Tensor, usage: Usage) -> WatchedCount:
    watched: WatchedCount
    if torch.compiler.is_dynamo_compiling():
        watched = count.as_subclass(WatchedCount)
    else:
        watched = count.as_subclass(_Dispatching)
        watched.__class__ = WatchedCount  # type: ignore[assignment]
        vars(watched)["__torch_dispatch__"] = _Dispatching.__torch_dispatch__
    watched.plain, watched.usage = count, usage
    return watched


def watch(count: Tensor) -> WatchedCount:
    if torch.__version__.startswith("2.7.") and "torch._dynamo" in sys.modules:
        torch._dynamo.config.traceable_tensor_subclasses.add(WatchedCount)  # Later releases trace any such class.
    return count if isinstance(count, WatchedCount) else _watching(count, Usage())


def scales_by_itself(trainer: Any) -> bool:
    """Whether the program has taken the loss into its own hands, and so may already make up for Trainer."""
    methods = ("compute_loss", "training_step", "get_batch_samples")
    return (
        trainer.compute_loss_func is not None
        or getattr(trainer, "loss_is_scaled_for_ga", None) is not None
        or not all(_is_trainers_own(getattr(trainer, name)) for name in methods)
    )


def _is_trainers_own(method: Any) -> bool:
    """Neither overridden, nor wrapped on the instance or the class by anyone but us."""
    homes = map(home_of, layers(getattr(method, "__func__", None)))
    return next((home for home in homes if home != "safe_modules.engine.site"), None) == "transformers.trainer"


def rank_factor(trainer: Any) -> int:
    """What Trainer multiplies a loss by, to undo DDP's averaging of one that is divided by all ranks' items."""
    if not trainer.args.average_tokens_across_devices:
        return 1
    # The releases that count items in a method of their own also leave tensor-parallel ranks out.
    replicas = trainer.get_tp_size() if hasattr(trainer, "_get_num_items_in_batch") else 1
    return trainer.accelerator.num_processes // replicas


def is_watchable(trainer: Any, count: Any) -> bool:
    # DataParallel scatters its inputs in C++, where the watch is lost.
    is_passed_on = isinstance(count, Tensor) and trainer.model_accepts_loss_kwargs and trainer.args.n_gpu <= 1
    return is_passed_on and not scales_by_itself(trainer)
