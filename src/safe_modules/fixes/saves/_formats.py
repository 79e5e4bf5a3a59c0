"""Judges a file by its own format alone. Nothing in it is executed."""

from __future__ import annotations

import json
import pickle
import pickletools
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from safe_modules._runtime import signals
from safe_modules.fixes.saves import _names

_LONGEST_HEADER = 100_000_000  # safetensors' own limit.
_LFS_POINTER = b"version https://git-lfs"
_TORCH_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")  # It opens the format from before torch 1.6.
_ELEMENT_SIZES = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Short": 2}


def is_well_formed(path: Path, *, quickly: bool = False) -> bool | None:
    """`None` for a format that we cannot judge. `quickly` finds a file that is cut short, but skips its CRCs."""
    try:
        size = path.stat().st_size
        if not size or not path.is_file() or is_lfs_pointer(path):
            return False
        with path.open("rb") as file:
            start = file.read(16)
            file.seek(0)
            if path.suffix == ".safetensors":
                length = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(min(length, _LONGEST_HEADER)))
                ends = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
                return 8 + length + max(ends, default=0) == size
            if path.suffix == ".json":
                json.loads(file.read())
                return True
            if path.name == "latest":
                return (path.parent / file.read().decode().strip()).is_dir() if size < 4096 else False
            if path.name == ".metadata":
                return any([*strings_in_pickle(path)])
            if path.suffix == ".distcp":
                return None
            if start.startswith(b"PK"):
                file.seek(-22, 2)  # The end record, which a zip reader would also find with garbage after it.
                return file.read(4) == b"PK\x05\x06" and (quickly or _members_are_intact(path))
            if _TORCH_MAGIC in start:
                return _end_of_old_torch_file(file) <= size
            # A library would have written one of the above, or a plain pickle. Other tools write a `model.bin`.
            if _names.kind_of(path.name) and path.name != "model.bin":
                _Outline(file).load()
                return True
            if path.suffix in (".pt", ".pth", ".ckpt", ".pkl"):
                file.seek(-1, 2)
                is_cut_pickle = start.startswith(pickle.PROTO) and file.read() != pickle.STOP
                return False if is_cut_pickle or not any(start) else None
    except Exception as error:  # Each parser has errors of its own for damaged input.
        signals.pass_on(error)
        return False
    return None


def is_lfs_pointer(path: Path) -> bool:
    return _start(path, len(_LFS_POINTER)) == _LFS_POINTER


def checks_itself(path: Path) -> bool:
    """Whether damage is likely to leave it malformed."""
    return path.suffix == ".json" or _start(path, 2) == b"PK"


def _start(path: Path, length: int) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(length)


def _members_are_intact(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        # torch can be told to write no checksums.
        return not any(member.CRC for member in archive.infolist()) or archive.testzip() is None


def _end_of_old_torch_file(file: IO[bytes]) -> int:
    """Five pickles, then each storage after its length."""
    outlines = [_Outline(file) for _ in range(5)]
    for outline in outlines:
        outline.load()
    return file.tell() + sum(8 + size for size in outlines[3].storages.values())


def strings_in_pickle(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        yield from (argument for _, argument, _ in pickletools.genops(file) if isinstance(argument, str))


def shard_lengths(metadata: Path) -> dict[str, int]:
    """How far a distributed checkpoint reads into each of its shards."""
    lengths: dict[str, int] = {}
    with metadata.open("rb") as file:
        for place in _Outline(file).load().state["storage_data"].values():
            name = place.state["relative_path"]
            lengths[name] = max(lengths.get(name, 0), place.state["offset"] + place.state["length"])
    return lengths


class _Inert:
    """Stands for every class and function that a pickle names."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *args: Any) -> _Inert:
        return _Inert()

    def _ignore(self, *args: Any) -> None:
        return None

    __setitem__ = append = extend = add = _ignore


class _Outline(pickle._Unpickler):
    """Reads a pickle's structure. The unpickler in C would allocate whatever a damaged index asks for.

    The library's own load cannot be the judge. `verify` must run nothing that a file names, and accelerate goes on
    without its random state if that fails to load.
    """

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.storages: dict[str, int] = {}

    def find_class(self, module: str, name: str) -> type:
        return type(name, (_Inert,), {})

    def persistent_load(self, identity: Any) -> _Inert:
        if identity[0] == "storage":
            _, kind, key, _, count = identity[:5]
            self.storages[key] = count * _ELEMENT_SIZES.get(kind.__name__.removesuffix("Storage"), 1)
        return _Inert()
