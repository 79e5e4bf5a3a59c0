"""What `status()` returns."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

State = Literal["pending", "active", "not needed", "disabled", "incompatible", "displaced"]


class Entry(NamedTuple):
    id: str
    state: State

    fired: int
    """How often the fix has intervened in this process. Compiled code counts once per compilation."""

    detail: str
    """Why the fix is incompatible or displaced, or where an active one leaves this job alone; otherwise empty."""


class Status:
    """A snapshot of every fix."""

    def __init__(self, entries: Sequence[Entry], tested_releases: Mapping[str, Sequence[str]]) -> None:
        self._entries = tuple(entries)
        self._tested_releases = tested_releases

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Status) and self._entries == other._entries

    def __repr__(self) -> str:
        releases = {name: release_label(name, tested) for name, tested in self._tested_releases.items()}
        rows = [("fix", "state", "fired", "release", "")]
        rows += [(e.id, e.state, str(e.fired), releases[e.id.partition(".")[0]], e.detail) for e in self]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


@functools.cache
def remembered_release(library: str, is_imported: bool) -> str | None:
    """Looked up again after the import, since a script may first change `sys.path`."""
    return installed_release(library)


def installed_release(library: str) -> str | None:
    from importlib import metadata  # Costs more than all of `patch_all()`, so only printing and reports pay for it.

    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None


def release_label(library: str, tested: Sequence[str]) -> str:
    if (version := installed_release(library)) is None:
        return "not installed"
    return version if version.partition("+")[0] in tested else f"{version} (untested)"
