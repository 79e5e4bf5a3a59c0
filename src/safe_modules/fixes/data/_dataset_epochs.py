"""Tells a dataset its epoch, unless its attributes show that the script does so. The dataset is never marked."""

from __future__ import annotations

import ctypes
import types
from collections.abc import Iterator
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import numpy
import torch

from safe_modules.fixes.data import _randomness

_DEPTH, _LONGEST_LIST = 3, 64
_SCALARS = int, float, str
_OPAQUE = type, types.ModuleType, torch.Tensor
_SHARED = Synchronized, ctypes.c_int, ctypes.c_long


class Snapshot:
    """A dataset's attributes, and those of the parts to which it may pass `set_epoch` on."""

    def __init__(self, dataset: Any) -> None:
        self._parts = [(part, _contents(part)) for part in _parts(dataset, _DEPTH)]

    def changes(self) -> Iterator[tuple[Any, Any]]:
        """Each value that has changed since, old and new. A class's attribute stands in for a missing one."""
        for part, before in self._parts:
            for name, new in (after := _contents(part)).items():
                old = before.get(name, getattr(type(part), name, None) if type(name) is str else None)
                if old is not new and not (type(old) in _SCALARS and type(new) in _SCALARS and old == new):
                    yield old, new
            yield from ((before[name], None) for name in before.keys() - after.keys())

    def put_back(self) -> None:
        for part, before in self._parts:
            if isinstance(part, torch.Tensor):
                part.fill_(before["value"])
            elif isinstance(part, _SHARED):
                part.value = before["value"]
            elif type(part) is list:
                part[:] = before.values()
            else:
                attributes = part if type(part) is dict else vars(part)
                attributes.update(before)
                for name in attributes.keys() - before.keys():
                    del attributes[name]


def _is_a_shared_number(value: Any) -> bool:
    """Such as reach persistent workers."""
    is_tensor = type(value) is torch.Tensor and value.numel() == 1 and value.is_cpu and not value.is_floating_point()
    return is_tensor or issubclass(type(value), _SHARED)


def _contents(part: Any) -> dict[Any, Any]:
    if _is_a_shared_number(part):
        return {"value": part.item() if isinstance(part, torch.Tensor) else part.value}
    return dict(enumerate(part) if type(part) is list else part if type(part) is dict else vars(part))


def _parts(value: Any, depth: int, is_named: bool = False) -> Iterator[Any]:
    """Any other object counts if the `set_epoch` of its owner names it."""
    kind, names = type(value), _names_in_set_epoch(type(value))
    is_small = (kind is list or (kind is dict and is_named)) and len(value) <= _LONGEST_LIST
    is_plain = kind.__dictoffset__ and not issubclass(kind, _OPAQUE)
    if is_small or _is_a_shared_number(value) or (is_plain and (is_named or hasattr(kind, "set_epoch"))):
        yield value
        for name, each in _contents(value).items() if depth else ():
            yield from _parts(each, depth - 1, name in names)


def _names_in_set_epoch(kind: type) -> set[str]:
    methods = (vars(each).get("set_epoch") for each in kind.__mro__)
    return {name for each in methods if type(each) is types.FunctionType for name in each.__code__.co_names}


def marks_of(dataset: Any) -> list[dict[Any, Any]]:
    """What a snapshot compares, and the start of what may be shuffled in place, with nothing held alive."""
    return [{name: _mark_of(each) for name, each in _contents(part).items()} for part in _parts(dataset, _DEPTH)]


def _mark_of(value: Any) -> Any:
    if type(value) is list:
        return id(value), *map(id, value[:_LONGEST_LIST])
    if type(value) is numpy.ndarray:
        return id(value), value.flat[:_LONGEST_LIST].tobytes()
    return value if type(value) in (int, str) else id(value)


def was_told_before(dataset: Any) -> bool:
    """Tries `set_epoch(0)`. If that takes the dataset back from another epoch, it is undone.

    It may well fill in or reshuffle a new dataset. That is told from the former by its keeping the epoch, 0, as well.
    """
    before, random_state = Snapshot(dataset), _randomness.global_state()
    try:
        dataset.set_epoch(0)
    except Exception:  # Its epochs may count from 1, and unpatched it is never given this one.
        before.put_back()
        return True
    replaced = [old for old, _ in before.changes() if old is not None and not (type(old) is int and old < 0)]
    values = (vars(dataset).get(name) for name in type(dataset).set_epoch.__code__.co_names)
    keeps_the_epoch = any(type(each) is int and each == 0 for each in values)
    if is_told := any(type(old) in _SCALARS or not keeps_the_epoch for old in replaced):
        before.put_back()
        _randomness.set_global_state(random_state)
    return is_told
