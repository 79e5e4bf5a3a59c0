"""The few file operations that the protocol is built from."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

OUR_PREFIX = "safe_modules_"
SYNC_VARIABLE = "SAFE_MODULES_FSYNC"


def is_on(variable: str) -> bool:
    value = os.environ.get(variable, "").strip().lower()
    if value not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise ValueError(f"{variable} must be 1 or 0, not {os.environ[variable]!r}")
    return value in ("1", "true", "yes", "on")


def sync(paths: Iterable[Path]) -> None:
    """Only on request, as it makes a save as slow as the disk. A killed process loses nothing without it."""
    for path in paths if is_on(SYNC_VARIABLE) else ():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def temporary_name(path: Path) -> Path:
    return path.with_name(f".{OUR_PREFIX}new.{path.name}")


def write_at_once(path: Path, content: bytes) -> None:
    temporary = temporary_name(path)
    temporary.unlink(missing_ok=True)  # One left by a kill may be a link to a file that we need.
    temporary.write_bytes(content)
    sync([temporary] if content else [])
    temporary.replace(path)
    sync([path.parent] if content else [])


def link(source: Path, target: Path) -> None:
    """Give a file a second name, replacing `target`. Where there are no hard links, it is copied."""
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = temporary_name(target)
    temporary.unlink(missing_ok=True)
    try:
        os.link(source, temporary)
    except OSError:
        shutil.copy2(source, temporary)
    temporary.replace(target)
    temporary.unlink(missing_ok=True)  # Renaming one link of a file over another leaves both.


def discard(folder: Path) -> None:
    """Renames it first, so that nobody finds it half deleted."""
    trash = folder.with_name(f".{OUR_PREFIX}trash")
    shutil.rmtree(trash, ignore_errors=True)
    if folder.is_dir():
        folder.rename(trash)
        shutil.rmtree(trash, ignore_errors=True)


def walk(folder: Path, enter: Callable[[str], bool] = lambda name: True) -> Iterator[tuple[str, os.stat_result]]:
    """Regular files by relative name, without our own. `enter` chooses among the subfolders at the top."""
    pending = [""]
    while pending:
        prefix = pending.pop()
        with os.scandir(folder / prefix) as entries:
            for entry in entries:
                if entry.name.startswith(f".{OUR_PREFIX}") or (not prefix and entry.name.startswith(OUR_PREFIX)):
                    continue
                try:
                    if entry.is_file(follow_symlinks=False):
                        yield prefix + entry.name, entry.stat()
                    elif entry.is_dir(follow_symlinks=False) and (prefix or enter(entry.name)):
                        pending.append(f"{prefix}{entry.name}/")
                except FileNotFoundError:  # Another rank's temporary file.
                    continue
