"""The record of a fault, and the hooks that repair it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class Hook(NamedTuple):
    """One upstream function or method, and what runs in its place."""

    module: str
    """The submodule that defines the target. A lazy package's own module may be discarded after its import."""

    target: str
    """`function` or `Class.method`."""

    wrapper: Callable[..., Any]
    """Called as `wrapper(original, *args, **kwargs)`."""

    parameters: tuple[str, ...] = ()
    """The target's leading parameters, in order, as far as the wrapper relies on them."""

    optional: bool = False
    """Only some releases have this target. A fix needs all of its other hooks, and at least one."""

    prepare: Callable[[Callable[..., Any]], object] | None = None
    """Called with `wrapper`, and with the function that takes the target's place, before they are installed."""

    @property
    def path(self) -> str:
        return f"{self.module}.{self.target}"


class Fix(NamedTuple):
    id: str
    """`<library>.<fault>`. The fix file, repro, test and diff are all named after the fault."""

    symptom: str
    cause: str
    remedy: str

    affected: str
    """The releases known to have the fault. A label: nothing is gated on a version."""

    links: tuple[str, ...]
    hooks: tuple[Hook, ...]
    fixed_in: str | None = None

    log_lines: tuple[str, ...] = ()
    """Words by which `explain` knows the fault in a log, with `...` for what varies. None if it is silent."""

    is_needed: Callable[[], bool] | None = None
    """Probes the stock library once the first hook's module is imported, with no RNG, device or collective."""

    only_where_targets_exist: bool = False
    """The fault came or went with its targets, so a release that lacks them is sound rather than incompatible."""

    no_diff_because: str | None = None
    """Why `patches/` has no diff for this fault."""

    @property
    def library(self) -> str:
        return self.id.partition(".")[0]

    @property
    def fault(self) -> str:
        return self.id.partition(".")[2]
