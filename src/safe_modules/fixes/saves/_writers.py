"""What the fixes of saving share."""

from __future__ import annotations

import contextvars
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix
from safe_modules.engine.upstream import Missing

SERIALIZATION = "torch.serialization"

# The `Writes` of the save that this thread is in.
_writes: contextvars.ContextVar[Any] = contextvars.ContextVar("writes", default=None)
# That of this process's latest save. A script may rewrite its files, as with averaged weights.
_latest: list[Any] = []
# Several fixes wrap each writer, and the first of them to claim a file chooses where it is written.
_is_claimed = contextvars.ContextVar("is_claimed", default=False)

ranks_save_together = contextvars.ContextVar("ranks_save_together", default=False)
"""Set around a save on a signal that all ranks have agreed to make."""


def warner(fix: Fix) -> Callable[[str], None]:
    """Each warning about a checkpoint matters to the run, so all are logged."""
    return functools.partial(fix.warn, every_time=True)


def leave_to_stock(fix: Fix, what: str) -> None:
    fix.tell(f"{what} runs unpatched, so it is neither crash-safe nor checksummed. Keep an earlier checkpoint.")


def writes_in_background(model: Any) -> bool:
    """Whether this is a DeepSpeed engine whose files may still be growing when its save returns."""
    writer = vars(model).get("checkpoint_engine")
    is_deepspeeds = any(kind.__module__.startswith("deepspeed.") for kind in type(writer).__mro__)
    return is_deepspeeds and type(writer).__name__ != "TorchCheckpointEngine"


def taking_part(fix: Fix, ranks: Any, together: bool) -> Any:
    """All of `ranks` for a call that they make together, and otherwise this one alone."""
    return ranks if together and ranks.all_have(fix.id) else ranks.alone()


def can_checksum() -> bool:
    """An install without its dependencies turns the fix off as the job starts, and does not fail its first save."""
    from importlib.util import find_spec

    if find_spec("xxhash") is None:
        raise Missing("xxhash is not installed")
    return True


def watch_writers(fix: Fix) -> None:
    """Have the writers tell a save of its files. They open them in C++ and Rust, where nothing else could see it."""
    fix.probe(can_checksum)
    fix.wraps(SERIALIZATION, "save", "obj", "f")(_torch_save)
    fix.wraps("safetensors.torch", "save_file", "tensors", "filename")(_save_file)


def watched(write: Callable[[], Any]) -> Callable[[Any], Any]:
    """`write` as the protocol calls it: with the `Writes` that is to learn of its files."""

    def run(writes: Any) -> Any:
        _latest[:] = [writes]
        token = _writes.set(writes)
        try:
            return write()
        finally:
            _writes.reset(token)

    return run


def enclosing_save(path: Any) -> Any:
    """The `Writes` of the save that this thread is making, if `path` is in its folder."""
    writes = _writes.get()
    return writes if writes is not None and is_a_path(path) and writes.name_of(path) is not None else None


def is_a_path(file: Any) -> bool:
    return isinstance(file, str | os.PathLike) and isinstance(os.fspath(file), str)


def bytes_of_tensors(content: Any) -> int:
    """What `torch.save` writes at least, as far as containers and modules show."""
    torch, sizes, seen, pending = sys.modules["torch"], {}, set(), [content]
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided:
            sizes[value.untyped_storage().data_ptr()] = value.untyped_storage().nbytes()
        elif isinstance(value, torch.nn.Module):
            pending += [*value.parameters(), *value.buffers()]
        elif isinstance(value, dict | list | tuple):
            pending += value.values() if isinstance(value, dict) else value
    return sum(sizes.values())


def is_claimed() -> bool:
    return _is_claimed.get()


def _write_claimed(writes: Any, path: Any, write: Callable[[str], Any]) -> Any:
    token = _is_claimed.set(True)
    try:
        return writes.write(os.fspath(path), write)
    finally:
        _is_claimed.reset(token)


def _write_outside_a_save(path: Any, write: Callable[[], Any]) -> Any:
    result = write()
    if _latest and _writes.get() is None and is_a_path(path) and not sys.is_finalizing():
        _latest[0].record_if_rewritten(path)
    return result


def _torch_save(original: Callable[..., Any], /, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
    if is_claimed() or (writes := enclosing_save(f)) is None:
        return _write_outside_a_save(f, lambda: original(obj, f, *args, **kwargs))
    return _write_claimed(writes, f, lambda path: original(obj, path, *args, **kwargs))


def _save_file(original: Callable[..., Any], /, tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
    if is_claimed() or (writes := enclosing_save(filename)) is None:
        return _write_outside_a_save(filename, lambda: original(tensors, filename, *args, **kwargs))
    if tuple(map(int, sys.modules["safetensors"].__version__.split(".")[:2])) >= (0, 8):  # It replaces its file itself.
        writes.note(filename)
        return original(tensors, filename, *args, **kwargs)
    return _write_claimed(writes, filename, lambda path: original(tensors, path, *args, **kwargs))
