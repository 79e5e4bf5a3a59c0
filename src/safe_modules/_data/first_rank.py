"""Hands a value from rank 0 to the others through the store, so that rank 0 never waits and no collective is made."""

from __future__ import annotations

import datetime
from collections import Counter

import torch.distributed as dist

_uses: Counter[str] = Counter()


def has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def next_key(topic: str) -> str:
    """Every rank's nth call gives the same key."""
    _uses[topic] += 1
    return f"safe_modules/{topic}/{_uses[topic]}"


def publish(key: str, value: bytes) -> None:
    if dist.get_rank() == 0:
        dist.distributed_c10d._get_default_store().set(key, value)  # type: ignore[arg-type]


def fetch(key: str, seconds: float | None = None) -> bytes:
    """Raises `RuntimeError` after `seconds`, or the process group's own timeout."""
    store = dist.distributed_c10d._get_default_store()
    if seconds is not None:
        store.wait([key], datetime.timedelta(seconds=seconds))
    return store.get(key)
