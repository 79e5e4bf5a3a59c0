"""All that the fixes say between ranks: agreeing that each has a fix, sharing a value, and failing together.

A collective that only some ranks make corrupts the others' sums with no error. So a fix that adds one first asks
`all_have`, which uses the group's key-value store and is no collective itself. The store outlives a torchrun restart,
so whatever is kept there must make sure that it is from this attempt.
"""

from __future__ import annotations

import contextlib
import datetime
import math
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from safe_modules._runtime.events import Reporter, deliberate, labelled, listing
from safe_modules._runtime.store import RANKS_NAMED, Agreement, backend_names, has_peers, store_of, timeout_of

Result = TypeVar("Result")

TIMEOUT_VARIABLE = "SAFE_MODULES_AGREEMENT_TIMEOUT"
_PATIENCE_AFTER_A_FAILURE = datetime.timedelta(seconds=15)

_shared: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


class Ranks:
    """This rank and its peers. With no peers, nothing here communicates."""

    def __init__(self, group: Any, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.has_peers = has_peers(group)
        self.group: Any = group if self.has_peers else None
        self.is_first = rank == 0 or not self.has_peers

    @classmethod
    def of(cls, group: Any = None) -> Ranks:
        """Those of a process group, by default the world."""
        if group is None and not (dist.is_available() and dist.is_initialized()):
            return cls(None, 0, 1)
        group = dist.group.WORLD if group is None else group
        return cls(group, group.rank(), group.size())

    @classmethod
    def of_job(cls, rank: int, size: int) -> Ranks:
        """Those that accelerate or Trainer counts. The default group may be the program's own, with other members."""
        world = cls.of()
        return world if (world.rank, world.size) == (rank, size) else cls(None, rank, size)

    def alone(self) -> Ranks:
        """For a call that this rank may make without the others."""
        return Ranks(None, self.rank, self.size)

    def __deepcopy__(self, memo: dict[int, Any]) -> Ranks:
        return self

    def once(self, name: str, make: Callable[[], Result]) -> Result:
        """A value that lasts as long as the group does. It must not refer to the group."""
        values = _shared.setdefault(self.group, {})
        if name not in values:
            values[name] = make()
        return values[name]

    @property
    def store(self) -> Any:
        """Our corner of the group's store. `None` with no peers, and for a group that has no store, as on MPI."""
        return store_of(self.group) if self.has_peers else None

    # Agreement.

    def announce(self, fix_id: str) -> None:
        """Say that this rank has the fix on, without waiting."""
        with contextlib.suppress(dist.DistError):  # The store's host may have exited, leaving this rank to work alone.
            self._announce(fix_id)

    def _announce(self, fix_id: str) -> bool:
        """Returns whether that is news."""
        if self.store is None or fix_id in (announced := self.once("announced", dict[str, Agreement])):
            return False
        announced[fix_id] = Agreement(self.store, fix_id, self.rank, self.size)
        return True

    def all_have(self, fix_id: str, *, have_met: bool = False) -> bool:
        """Whether every rank has the fix on. All get the same answer. Ask only inside a call that all of them make.

        With `have_met`, the ranks have finished a collective since the place where they announce, so one that has not
        announced lacks the fix, and the others are told that it is left off. Otherwise a rank that is missing may be
        slow, so this waits as long as the group would, and then raises. With no store it must take them on trust.
        """
        may_wait = self._announce(fix_id) or not have_met
        return self.store is None or self.once(f"verdict on {fix_id}", lambda: self._agree(fix_id, may_wait))

    def is_known_to_lack(self, fix_id: str) -> bool:
        """Whether `all_have` has said no. One rank may ask this alone."""
        return self.has_peers and _shared.get(self.group, {}).get(f"verdict on {fix_id}") is False

    def all_vote_for(self, fix_id: str, topic: str, is_in_favour: bool, seconds: float) -> bool:
        """For a place that some ranks may never reach. Those that do get the same answer. Ask `all_have` first.

        A rank that is against does not wait. The others do, for `seconds` or half the group's time-out if that is less.
        """
        if self.store is None:
            return False
        seconds = min(seconds, timeout_of(self.group).total_seconds() / 2)
        with contextlib.suppress(RuntimeError):  # The store's host may have exited.
            return self.once("announced", dict[str, Agreement])[fix_id].is_unanimous(topic, is_in_favour, seconds)
        return False

    def _agree(self, fix_id: str, may_wait: bool) -> bool:
        agreement, patience = self.once("announced", dict[str, Agreement])[fix_id], self._patience()
        absence = self._absence(agreement.absent_ranks(patience if may_wait else None))
        if absence and may_wait:
            advice = f"If they are only slow, set {TIMEOUT_VARIABLE} higher."
            waited = f"after {patience.total_seconds():g} s"
            raise deliberate(RuntimeError(labelled(fix_id, f"communicates, but {waited} {absence} {advice}")))
        if objection := agreement.objection(absence, have_met=not may_wait):
            Reporter(fix_id).tell(f"communicates, and is left off because {objection}")
        return not objection

    def _absence(self, absent: list[int]) -> str | None:
        if not absent:
            return None
        names = listing(str(dist.get_global_rank(self.group, rank)) for rank in absent)
        names += ", among others" if len(absent) == RANKS_NAMED else ""
        return f"it is not on in rank{'s' * (len(absent) > 1)} {names}. Call patch_all() alike on every rank."

    def _patience(self) -> datetime.timedelta:
        if not (text := os.environ.get(TIMEOUT_VARIABLE, "").strip()):
            return timeout_of(self.group)
        with contextlib.suppress(ValueError, OverflowError):
            if 0 < float(text) < math.inf:
                return datetime.timedelta(seconds=float(text))
        raise deliberate(ValueError(f"{TIMEOUT_VARIABLE} must be a positive number of seconds, not {text!r}"))

    # Collectives.

    def from_first(self, value: Result) -> Result:
        """The first rank's value."""
        return self.from_rank(0, value)

    def from_rank(self, rank: int, value: Result) -> Result:
        message = [value]
        if self.has_peers:
            dist.broadcast_object_list(message, group=self.group, group_src=rank)
        return message[0]

    def told_by_first(self, step: Callable[[], Result]) -> Result:
        """The result of a step that only the first rank makes. If it raises there, this raises on all."""
        value: Any = None
        try:
            value = step() if self.is_first else None
        except Exception as error:
            self.from_first((None, _portable(error)))
            raise
        value, problem = self.from_first((value, None))
        if problem:
            raise problem[0](f"on rank 0: {problem[1]}")
        return value

    def meet(self, step: Callable[[], Sequence[int] | None], count: int = 0) -> list[int]:
        """The largest of each of `step`'s `count` integers. If it raises on one rank, this raises on all.

        It is one small all-reduce, whatever the number of ranks.
        """
        try:
            values = step() or []
        except Exception as error:
            return self._meet([0] * count, error)
        return self._meet(values, None)

    def _meet(self, values: Sequence[int], failure: BaseException | None) -> list[int]:
        if not self.has_peers:
            if failure is not None:
                raise failure
            return list(values)
        *values, precedence = self.largest([*values, 0 if failure is None else self.size - self.rank])
        if precedence:
            problem: Any = self.from_rank(self.size - precedence, None if failure is None else _portable(failure))
            raise failure or problem[0](f"on rank {self.size - precedence}: {problem[1]}")
        return values

    def largest(self, values: list[Any], device: torch.device | str | None = None) -> list[int]:
        """At each position, the largest of the ranks' integers. By default they go the way that objects do."""
        device = device or dist.distributed_c10d._get_object_coll_device(self.group)
        tensor = torch.tensor(values, dtype=torch.int64, device=device)
        if self.has_peers:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.group)
        return tensor.tolist()

    def gather(self, step: Callable[[], Result]) -> list[Result]:
        """Every rank's result of `step`. If it raises on one rank, this raises on all."""
        try:
            value = step()
        except Exception as error:
            return self._exchange(None, error)
        return self._exchange(value, None)

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block raises on any rank, all raise one error, which has what each of them found."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        reports = self._reports(None, failure)
        if failure is not None and len(set(reports)) == 1:
            raise failure
        if (joint := _joint_error(reports)) is not None:
            raise joint from failure

    def run_library(self, key: str, step: Callable[[], Result], *, communicates: bool = False) -> Result:
        """Run a step that may make collectives of its own. If it raises on one rank, this raises on all.

        `key` is the same on every rank, and has not been used before. If the step is known to communicate, a rank
        that fails and cannot reach the store raises alone.
        """
        value: Any = None
        failure = None
        try:
            value = step()
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # DCP's error is no `Exception`.
            failure = error
        if not self._leave_library(key, failure) and failure is not None and communicates:
            raise failure
        self._meet([], failure)
        if self.store is not None and self.rank == 0:
            with contextlib.suppress(RuntimeError):
                self.store.delete_key(f"{key}/left")
                self.store.delete_key(f"{key}/verdict")
        return value

    def _leave_library(self, key: str, failure: BaseException | None) -> bool:
        """A peer may be waiting for us in one of the library's collectives, which ours must not be paired with.

        So a rank that failed goes on to ours only once all have left. If they do not, it gives up, for all of them.
        Returns whether all are known to have left.
        """
        if self.store is None:
            return False
        verdict = b""
        with contextlib.suppress(RuntimeError):  # A store in a file may be on the disk that is full.
            if self.store.add(f"{key}/left", 1) == self.size:
                verdict = self.store.compare_set(f"{key}/verdict", "", "all left")
            elif failure is not None:
                with contextlib.suppress(RuntimeError):
                    self.store.wait([f"{key}/verdict"], _PATIENCE_AFTER_A_FAILURE)
                verdict = self.store.compare_set(f"{key}/verdict", "", "given up")
            elif self.store.check([f"{key}/verdict"]):
                verdict = self.store.get(f"{key}/verdict")
        if verdict == b"given up":
            raise failure or RuntimeError("the save failed on another rank, whose error names the cause")
        return verdict == b"all left"

    def _reports(self, value: Any, error: BaseException | None) -> list[Any]:
        report = value, None if error is None else _portable(error)
        reports = [report] * (self.size if self.has_peers else 1)
        if self.has_peers:
            dist.all_gather_object(reports, report, group=self.group)
        return reports

    def _exchange(self, value: Any, error: Exception | None) -> list[Any]:
        reports = self._reports(value, error)
        _raise(reports, error)
        return [value for value, _ in reports]


def uses_nccl(group: Any) -> bool:
    """Whether the group's GPU tensors go over NCCL. It may have another back end for the CPU."""
    return any(name.startswith("nccl") for name in backend_names(group))  # Also nccl2, nccl-lazy and nccl-legacy.


def _portable(error: BaseException) -> tuple[type[Exception], str]:
    kind = next((kind for kind in (FileNotFoundError, OSError, ValueError) if isinstance(error, kind)), RuntimeError)
    return kind, str(error) if type(error) is kind else f"{type(error).__name__}: {error}"


def _raise(reports: list[Any], own: BaseException | None) -> None:
    if (error := own or _joint_error(reports)) is not None:
        raise error


def _joint_error(reports: list[Any]) -> Exception | None:
    first_ranks: dict[Any, int] = {}
    for rank, (_, problem) in enumerate(reports):
        if problem:
            first_ranks.setdefault(problem, rank)
    lines = [f"on rank {rank}: {message}" for (_, message), rank in first_ranks.items()]
    return next(iter(first_ranks))[0]("\n".join(lines[:RANKS_NAMED])) if lines else None
