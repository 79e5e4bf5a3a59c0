"""Where the ranks' background threads leave notes for each other, in the store of the job's default group.

The store outlives a restart. So each rank draws a ticket from a counter as it joins, and stamps each note with the
count that it saw last. A stamp that is not below the reader's ticket shows that the writer was alive after the reader
joined. No other note is believed. No call here waits for a key.
"""

from __future__ import annotations

import ctypes
import datetime
import json
import os
import re
import select
import struct
import uuid
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from safe_modules._runtime.store import stores_of

_CONNECT_TIMEOUT = datetime.timedelta(seconds=5)


class Board:
    """Any call raises `RuntimeError` once the store has gone."""

    def __init__(self, store: Any, rank: int, is_there: Callable[[], bool] = lambda: True) -> None:
        self._open_store, self.rank, self._is_there = store, rank, is_there
        self.stamp = self._ticket = self._store.add("count", 1)

    @property
    def _store(self) -> Any:
        """torch logs a stack trace for each call that fails, and rank 0 may well exit first, with the store."""
        if self._open_store is None or not self._is_there():
            raise RuntimeError("the store has gone")
        return self._open_store

    def close(self) -> None:
        """At once, and not at some later collection: torch deletes a store's file only when the store is freed."""
        self._open_store = None

    def has_news(self) -> bool:
        """Whether a rank has joined or rung since the last time. It also renews this rank's stamp."""
        previous, self.stamp = self.stamp, int(self._store.get("count"))
        return self.stamp != previous

    def ring(self) -> None:
        self._store.add("count", 1)

    def post(self, key: str, value: Any) -> None:
        """Like `append`, it expects no reply, so it cannot fail because the store closes meanwhile."""
        self._store.set(key, self._note(value))

    def append(self, key: str, value: Any) -> None:
        self._store.append(key, self._note(value))

    def read(self, key: str) -> Any:
        """`None` if this attempt has posted nothing there."""
        return next(iter(self.read_all(key).values()), None)

    def read_all(self, key: str) -> dict[int, Any]:
        """What was appended, by rank."""
        return self._believed(self._raw(key))

    def claim(self, key: str, value: Any = True, is_over: Callable[[Any], bool] = lambda _: False) -> bool:
        """Post it unless another note stands there. Of ranks that try at once, one succeeds."""
        standing = self._raw(key)
        if not all(map(is_over, self._believed(standing).values())):
            return False
        note = self._note(value)
        return bool(self._store.compare_set(key, standing, note).decode() == note)

    def delete(self, key: str) -> None:
        self._store.delete_key(key)

    def _raw(self, key: str) -> str:
        return self._store.get(key).decode() if self._store.check([key]) else ""

    def _note(self, value: Any) -> str:
        return json.dumps([self._ticket, self.stamp, self.rank, value], separators=(",", ":")) + "\n"

    def _believed(self, notes: str) -> dict[int, Any]:
        """A node that was cut off may still run an earlier attempt's rank. The later ticket has the last word."""
        by_ticket = sorted(map(json.loads, notes.splitlines()), key=lambda note: note[0])
        return {rank: value for _, stamp, rank, value in by_ticket if stamp >= self._ticket}


def job_token(group: Any, name: str) -> str | None:
    """Jobs may share a TCP store's server, each under a prefix that cannot be read. This stands in for the prefix.

    It is the one call on the job's own connection. `clone` would keep the prefix, but is not in torch 2.7, and tries
    to connect for as long as the group's time-out.
    """
    store, base = stores_of(group)
    if type(base) is not dist.TCPStore or not _test_of_connection(base)():
        return None
    return str(store.compare_set(f"safe_modules/{name}/{group.size()}", "", uuid.uuid4().hex[:12]).decode())


def open_board(group: Any, name: str, token: str | None = None) -> Board | None:
    """`None` for a group with no store, or with one that may not be safe to use from a second thread."""
    store, base = stores_of(group)
    kind = type(base)
    if kind is dist.FileStore:
        # It holds no lock while it waits. A second handle would keep torch from deleting the file at the end.
        path, own = base.path, dist.PrefixStore(f"safe_modules/{name}/{group.size()}", store)
        return Board(own, group.rank(), lambda: os.path.exists(path))
    if (token := token or job_token(group, name)) is None or not _test_of_connection(base)():
        return None
    connection = dist.TCPStore(
        base.host, base.port, timeout=_CONNECT_TIMEOUT, wait_for_workers=False, use_libuv=base.libuvBackend
    )
    return Board(dist.PrefixStore(f"safe_modules/{token}", connection), group.rank(), _test_of_connection(connection))


def _test_of_connection(store: Any) -> Callable[[], bool]:
    """Asks the kernel whether the server has hung up. torch shows the socket only in the store's `repr`.

    `select.poll` would let go of the GIL, and the answer would be milliseconds old before a busy job gave it back.
    """
    if (found := re.search(r"\bfd=(\d+)", repr(store))) is None or not hasattr(select, "POLLRDHUP"):
        return lambda: True
    request, poll = (
        ctypes.create_string_buffer(struct.pack("ihh", int(found[1]), select.POLLRDHUP, 0)),
        ctypes.PyDLL(None).poll,
    )
    return lambda: poll(request, 1, 0) < 1
