"""One DDP module's steps: when its reducer is armed, and how a reduction that is short of gradients gets finished.

A step runs in one of two ways. *Live*, the reducer works exactly as on stock, and a short rank hands it the missing
gradients when backward ends. *Held*, the reducer is armed only when backward ends, and gets all the gradients then.
Live is right only if nothing else uses the process group during backward; docs/ddp.md says why.
"""

from __future__ import annotations

import itertools
import operator
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from safe_modules.ddp import _reducer
from safe_modules.ddp._census import Census
from safe_modules.ddp._graph import Arrivals, next_node_number, reaches
from safe_modules.ddp._report import Report

_module_numbers: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
_forward_numbers = itertools.count()


class Tracker:
    def __init__(self, ddp: Any, parameters: Sequence[Tensor], sparse: Sequence[bool], report: Report) -> None:
        self._ddp = weakref.ref(ddp)
        self._parameters, self._sparse = parameters, sparse
        self._report = report
        self._number: int | None = None
        self._reductions = 0
        # Whether backward has the process group to itself, by the number of collectives that the forward made.
        self._has_group_alone: dict[int, bool] = {}

        self.mode: Literal["live", "held", "reopened"] | None = None
        """`reopened`: the step was reduced while short, and a later backward may bring the rest."""
        self.thread = self.forward_number = self.forward_collectives = 0
        self._forward_start = (0, 0)
        self._nodes = range(0)
        self._situation = 0
        self._stamps: list[int] = []
        self._missing: list[int] = []
        self._peers_will_follow = False

        self._arrivals: Arrivals | None = None
        self._arrived: dict[int, None] | None = None
        self._arrived_twice = self._continues_step = False
        self._collectives_before = 0

    @property
    def group(self) -> dist.ProcessGroup:
        return self._ddp().process_group  # type: ignore[union-attr]

    def close_step(self) -> None:
        """A new forward has begun, so no later backward belongs to the last step."""
        if self.mode == "reopened":
            self.mode = None
            self._report.confirm()

    def forward_begins(self) -> None:
        self._forward_start = next_node_number(), _reducer.collectives_so_far(self.group)

    def forward_ended(self, neighbours: Sequence[Tracker]) -> bool:
        """Decide whether the step runs live. `neighbours` are the other armed modules on the group."""
        first_node, collectives = self._forward_start
        self.forward_collectives = _reducer.collectives_so_far(self.group) - collectives
        self._situation = self.forward_collectives + sum(other.forward_collectives for other in neighbours)
        self._nodes = range(first_node if self.mode is None else self._nodes.start, next_node_number())
        self.thread, self.forward_number = threading.get_ident(), next(_forward_numbers)
        may_be_live = self._has_group_alone.get(self._situation) and all(other.mode != "live" for other in neighbours)
        # An armed reducer cannot be disarmed, and a forward inside backward may be followed by its own backward.
        is_live = self.mode == "live" or may_be_live or torch._C._current_graph_task_id() != -1
        self.mode = "live" if is_live else "held"
        self._stamps = _reducer.stamps(self._ddp())
        self._watch_arrivals(not is_live)
        return bool(is_live)

    def leave_to_stock(self) -> None:
        self.mode = None
        self._watch_arrivals(False)

    def _watch_arrivals(self, watch: bool) -> None:
        if watch and self._arrivals is None:
            self._arrivals = Arrivals(self._parameters, self._on_arrival)
        elif not watch and self._arrivals is not None:
            self._arrivals.remove()
            self._arrivals = None

    def _on_arrival(self, index: int) -> None:
        if self._arrived is None:
            if self.mode == "held":  # A backward that we were not told of must still be synchronised.
                self.mode = None
                _reducer.arm(self._ddp())
            return
        if not self._arrived and not self._situation:
            # What the loss communicated came before any gradient, on every rank alike.
            self._collectives_before = _reducer.collectives_so_far(self.group)
        self._arrived_twice |= index in self._arrived
        self._arrived[index] = None

    def backward_begins(self, roots: Sequence[Any]) -> None:
        if self.mode == "live":
            return
        self._watch_arrivals(True)
        self._arrived, self._arrived_twice = {}, False
        self._continues_step = self.mode == "reopened" and reaches(roots, self._nodes)
        self._collectives_before = _reducer.collectives_so_far(self.group)

    def backward_ended(self) -> None:
        self._arrived = None

    def learn(self) -> None:
        """Note whether a held backward saw other collectives. Only valid if no live module took part in it."""
        if self.mode == "held" and self._arrived:
            alone = _reducer.collectives_so_far(self.group) == self._collectives_before and not self._arrived_twice
            self._has_group_alone[self._situation] = alone and self._has_group_alone.get(self._situation, True)

    def finish_live(self) -> bool:
        """Complete whatever the reducer itself began in this backward. Returns whether it began anything."""
        ddp = self._ddp()
        stamps = _reducer.stamps(ddp)
        missing = list(itertools.compress(range(len(stamps)), map(operator.eq, stamps, self._stamps)))
        # Asking the reducer costs an exception, so it is asked only when a stamp may merely have repeated.
        is_surely_short = len(missing) < len(stamps) and any(self._parameters[n].grad is None for n in missing)
        if missing and not (is_surely_short or _reducer.is_waiting(ddp)):
            if len(missing) == len(stamps):
                return False
            missing = []
        self._arrived = None
        self._reduce(missing, missing)
        return True

    def finish_held(self) -> None:
        arrived, self._arrived = self._arrived, None
        if arrived is None or not (arrived or self._continues_step):
            return
        everything = range(len(self._parameters))
        if self.mode == "reopened":
            # A backward of the bare module, perhaps on one rank alone, is no part of the step.
            if not (self._continues_step or arrived.keys() <= set(self._missing)):
                return
            if not self._peers_will_follow:
                if not arrived:
                    return
                raise RuntimeError(
                    f"DDP cannot synchronise this backward, which reached {self._names(list(arrived))}: the step's "
                    "first backward skipped parameters on this rank but not on every rank, so the others take the "
                    "step to be over. Add the losses and call backward once."
                )
        missing = [n for n in (self._missing if self.mode == "reopened" else everything) if n not in arrived]
        _reducer.arm(self._ddp())
        # In their order of arrival, from which the reducer lays out its buckets, as it would have on stock.
        self._reduce([*arrived, *(n for n in everything if n not in arrived)], missing)

    def _reduce(self, undelivered: list[int], missing: list[int]) -> None:
        if self._number is None:  # Numbered now, because ranks reduce in the same order but may not build in it.
            self._number = next(_module_numbers[self.group.group_name])
        self._reductions += 1
        if self.mode == "reopened":
            self._report.withdraw()
        self.mode, self._missing = None, missing
        if missing:
            self._peers_will_follow = self._deliver_short(undelivered)
            self.mode = "reopened"
            self._report.suspect(lambda: self._names(missing))
        elif undelivered:
            self._deliver(undelivered)
        self._stamps = _reducer.stamps(self._ddp())

    def _deliver_short(self, undelivered: list[int]) -> bool:
        """Returns whether every rank was short."""
        without_gradient = [index for index in self._missing if self._parameters[index].grad is None]
        census = Census(self.group, f"{self._number}/{self._reductions}", without_gradient)
        self._deliver(undelivered)
        for device in {self._parameters[index].device for index in (0, -1)} - {torch.device("cpu")}:
            torch.accelerator.current_stream(device).synchronize()  # Only then have all ranks surely signed in.
        unused = census.unused_everywhere()
        for index in unused or ():
            self._parameters[index].grad = None
        return unused is not None

    def _deliver(self, indices: list[int]) -> None:
        for parameter in (self._parameters[index] for index in indices if self._sparse[index]):
            if parameter.grad is None:  # The reducer has no zeros of its own for these.
                parameter.grad = (
                    parameter.new_empty(0, *parameter.shape[1:])
                    .to_sparse(1)
                    .sparse_resize_(parameter.shape, 1, parameter.dim() - 1)
                )
        _reducer.deliver(self._ddp(), indices)

    def _names(self, indices: Sequence[int]) -> str:
        return self._report.names([self._parameters[index] for index in indices])

    def names_without_gradient(self) -> str:
        return self._names([index for index, parameter in enumerate(self._parameters) if parameter.grad is None])
