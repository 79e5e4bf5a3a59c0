"""Decides whether a module's step may all-reduce its buckets during backward, as unpatched DDP does.

A rank with unused parameters launches some of its buckets only when backward ends. If anything else communicates in
backward, as `SyncBatchNorm` does, that rank's collectives are then in another order than its peers'. So a step overlaps
only once a like step has been seen to have no other collectives in its backward. Steps are alike if their forwards
made the same number of collectives. Every rank sees the same numbers, and so decides the same.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from safe_modules.ddp._reducer import Reducer


class Overlap:
    def __init__(self, reducer: Reducer, has_peers: bool) -> None:
        self._reducer, self._has_peers = reducer, has_peers
        self.follows_another_module = False
        """It has shared a backward with a module that reduces before it, so it never overlaps."""

        self._messages = 0
        """Sends and receives. NCCL leaves them out of its count, and yet runs them in order with it."""
        self._before_forward = self._before_backward = 0
        self._in_own_forward = self._in_all_forwards = 0
        self._has_quiet_backward: dict[int, bool] = {}
        """By the number of collectives in the forwards before it."""

    def forward_begins(self) -> None:
        self._before_forward = self.collectives_so_far()

    def forward_ended(self, others: Sequence[Overlap]) -> bool:
        """Returns whether this step may overlap. `others` are the modules that await a backward too."""
        self._in_own_forward = self.collectives_so_far() - self._before_forward
        self._in_all_forwards = sum(each._in_own_forward for each in (self, *others))
        return not self.follows_another_module and self._has_quiet_backward.get(self._in_all_forwards, False)

    def backward_begins(self) -> None:
        self._before_backward = self.collectives_so_far()

    def first_gradient_arrives(self) -> None:
        if not self._in_all_forwards:  # What the loss communicated came before any gradient, on every rank alike.
            self.backward_begins()

    def was_backward_quiet(self) -> bool:
        can_tell = not self._has_peers or self._counted_by_backends() is not None
        return can_tell and self.collectives_so_far() == self._before_backward

    def learn(self, is_quiet: bool) -> None:
        """One backward that was not quiet counts for good."""
        kind = self._in_all_forwards
        self._has_quiet_backward[kind] = is_quiet and self._has_quiet_backward.get(kind, True)

    def collectives_so_far(self) -> int:
        return (self._counted_by_backends() or 0) + self._messages

    def count_message(self, group: Any) -> None:
        self._messages += type(self._backend_of(group)) is type(self._backend_of(self._reducer.ddp().process_group))

    def _counted_by_backends(self) -> int | None:
        """On the module's group, and all others with its kind of back end: NCCL needs one order across them.

        `None` on a back end that does not count. gloo, NCCL and their like do.
        """
        group = self._reducer.ddp().process_group
        own = self._backend_of(group)
        others = (self._backend_of(each) for each in list(dist.distributed_c10d._world.pg_map) if each is not group)
        try:
            return sum(each._get_sequence_number_for_group() for each in (own, *others) if type(each) is type(own))
        except (AttributeError, RuntimeError):
            return None

    def _backend_of(self, group: Any) -> Any:
        try:
            return group._get_backend(self._reducer.parameters[0].device)
        except (AttributeError, RuntimeError):
            return None
