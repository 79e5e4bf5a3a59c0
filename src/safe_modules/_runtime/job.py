"""Which rank this process is, and what the environment asks of it. It needs no torch until there is a group."""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from typing import Any, NamedTuple

FEW_RANKS = 8
"""A line that many ranks have to say is printed by about this many of them."""

STOP_VARIABLE = "SAFE_MODULES_STOP_ON_FAULT"

_PATIENCE_SECONDS = 5
_LAUNCHERS_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
_inherited_groups: weakref.WeakSet[Any] = weakref.WeakSet()


class Place(NamedTuple):
    rank: int | None
    """`None` in a process that no launcher has numbered, and that is in no process group."""

    world_size: int


def place() -> Place:
    if (group := _default_group()) is not None:
        return Place(group.rank(), group.size())
    for rank, size in _LAUNCHERS_VARIABLES:
        with contextlib.suppress(KeyError, ValueError):
            if int(os.environ[rank]) >= 0:
                return Place(int(os.environ[rank]), int(os.environ.get(size, 1)))
    return Place(None, 1)


def _default_group() -> Any:
    members = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "GroupMember", None)
    return members and members.WORLD


def has_own_group() -> bool:
    """A fork, such as a data loader's worker, shares its parent's connections and must not use them."""
    return (group := _default_group()) is not None and group not in _inherited_groups


def _note_fork() -> None:
    if (group := _default_group()) is not None:
        _inherited_groups.add(group)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def restart_count() -> str:
    """As this node counts them. Another node's count may differ in the same attempt."""
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")


def is_among_first_to_say(topic: str, *, is_routine: bool) -> bool:
    """The ranks count themselves in the group's store, so a line that only rank 4,000 has is still printed.

    Where there is none, a routine line is left to the first ranks, and any other is printed by all.
    """
    rank, size = place()
    if not rank or size <= FEW_RANKS:
        return True
    if has_own_group() and (count := _count_in_store(f"said/{restart_count()}/{topic[:200]!a}")):
        return count < FEW_RANKS
    return rank < FEW_RANKS or not is_routine


def _count_in_store(key: str) -> int | None:
    """A log line must not hang a job whose store is gone, or is held by a thread that waits on it."""
    import threading

    from safe_modules._runtime.store import has_peers, store_of

    group, counts = _default_group(), []

    def count() -> None:
        with contextlib.suppress(RuntimeError):
            store = store_of(group) if has_peers(group) else None
            counts.append(store and store.add(key, 1))

    with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
        (thread := threading.Thread(target=count, daemon=True)).start()
        thread.join(_PATIENCE_SECONDS)
    return counts[0] if counts else None


def is_on(variable: str) -> bool:
    value = os.environ.get(variable, "").strip().lower()
    if value not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise ValueError(f"{variable} must be 1 or 0, not {os.environ[variable]!r}")
    return value in ("1", "true", "yes", "on")
