"""The ranks that take part in a save or a load. A failure on one is a failure on all."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

Result = TypeVar("Result")

_PATIENCE_SECONDS = 15.0


class Ranks:
    def __init__(self, together: bool) -> None:
        """Unless `together`, this rank acts alone and nothing here communicates."""
        self.rank, self.world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.together = together and self.world_size > 1

    def gather(self, step: Callable[[], Result]) -> list[Result]:
        """Every rank's result of `step`, which must make no collective."""
        try:
            value = step()
        except Exception as error:
            return self._exchange(None, error)
        return self._exchange(value, None)

    def mine(self, results: list[Result]) -> Result:
        return results[self.rank if self.together else 0]

    def run_library(self, key: str, step: Callable[[], Result], undo: Callable[[], None]) -> Result:
        """Run a step that may make collectives of its own. If it fails anywhere, `undo` runs once all have stopped."""
        value: Any = None
        failure = None
        try:
            value = step()
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # DCP's error is no `Exception`.
            failure = error
        if self.together:
            self._leave_library(f"safe_modules/save/{key}", failure)
        reports = self._reports(None, failure)
        if self.together and self.rank == 0:
            with contextlib.suppress(RuntimeError):
                dist.distributed_c10d._get_default_store().delete_key(f"safe_modules/save/{key}")
        if any(problem for _, problem in reports):
            undo()
            _raise(reports, failure)
        return value

    def _leave_library(self, key: str, failure: BaseException | None) -> None:
        """A peer may be waiting for us in one of the library's collectives, which ours must not be paired with."""
        store = dist.distributed_c10d._get_default_store()
        try:
            left, deadline = store.add(key, 1), time.monotonic() + _PATIENCE_SECONDS
        except RuntimeError:  # A store in a file may be on the disk that is full.
            return
        if left < 0:
            raise failure or RuntimeError("the save failed on another rank, whose error names the cause")
        while failure is not None and 0 < left < self.world_size:
            time.sleep(0.02)
            left = store.add(key, 0 if time.monotonic() < deadline else -2 * self.world_size)
        if failure is not None and left < 0:
            raise failure

    def _reports(self, value: Any, error: BaseException | None) -> list[Any]:
        report = value, None if error is None else (isinstance(error, OSError), f"{type(error).__name__}: {error}")
        reports = [report] * (self.world_size if self.together else 1)
        if self.together:
            dist.all_gather_object(reports, report)
        return reports

    def _exchange(self, value: Any, error: Exception | None) -> list[Any]:
        reports = self._reports(value, error)
        _raise(reports, error)
        return [value for value, _ in reports]


def _raise(reports: list[Any], own: BaseException | None) -> None:
    if own is not None:
        raise own
    for rank, (_, problem) in enumerate(reports):
        if problem:
            is_os_error, message = problem
            raise (OSError if is_os_error else RuntimeError)(f"on rank {rank}: {message}")
