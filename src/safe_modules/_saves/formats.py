"""Judges a file by its own format alone. Nothing in it is executed."""

from __future__ import annotations

import json
import pickletools
import zipfile
from collections.abc import Iterator
from pathlib import Path

_LONGEST_HEADER = 100_000_000  # safetensors' own limit.


def is_well_formed(path: Path) -> bool | None:
    """`None` for a format that we cannot judge."""
    try:
        with path.open("rb") as file:
            start, size = file.read(8), path.stat().st_size
            if not size:
                return False
            if path.suffix == ".safetensors":
                length = int.from_bytes(start, "little")
                header = json.loads(file.read(min(length, _LONGEST_HEADER)))
                ends = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
                return 8 + length + max(ends, default=0) == size
            if path.suffix == ".json":
                json.loads(start + file.read())
                return True
            if path.name == ".metadata":
                return any([*strings_in_pickle(path)])
            if start.startswith(b"PK") and path.suffix != ".distcp":
                file.seek(-22, 2)  # The end record, which a zip reader would also find with garbage after it.
                return file.read(4) == b"PK\x05\x06" and _members_are_intact(path)
    except Exception:  # Each parser has errors of its own for damaged input.
        return False
    return None


def _members_are_intact(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        # torch can be told to write no checksums.
        return not any(member.CRC for member in archive.infolist()) or archive.testzip() is None


def strings_in_pickle(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        yield from (argument for _, argument, _ in pickletools.genops(file) if isinstance(argument, str))
