"""Reads one step of an optimizer: what it starts from, which gradient it takes, and what it leaves."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from safe_modules._check import records as r
from safe_modules._check.observer import zero
from safe_modules._check.observer.ledger import Ledger, sample
from safe_modules._check.observer.models import Parameter, gradient_of
from safe_modules._check.tensors import LOW_PRECISION, digest, digest_of, leaves, local, sketch
from safe_modules._probes.models import ENGINE, is_a, is_dtensor, parameters_of


def shares(parameters: Iterable[Parameter]) -> dict[str, r.Share]:
    found = {}
    for parameter in (each for each in parameters if each.holder.requires_grad):
        values, layout = gradient_of(parameter) or (torch.empty(0), parameter.layout)
        found[parameter.name] = r.Share(layout.team, sketch(values, layout.shape, layout.region))
    return found


class StepReader:
    """A step may hold others: ZeRO's of each part of its state, or a wrapper's of the optimizer inside it."""

    def __init__(
        self, update: r.Update, owner: Any, parameters: list[Parameter], is_replayed: bool, active: set[str]
    ) -> None:
        """`active` has the parameters that have had a gradient."""
        self.update, self._is_replayed, self._active = update, is_replayed, active
        self.engine = owner if is_a(owner, ENGINE) else None
        self._parameters = parameters
        self._by_holder: dict[int, list[Parameter]] = collections.defaultdict(list)
        for parameter in parameters:
            self._by_holder[id(parameter.holder)].append(parameter)
        self.holders: dict[int, Tensor] = {}
        self._state: dict[str, list[object]] = collections.defaultdict(list)
        self._digests: dict[str, list[r.Digest]] = collections.defaultdict(list)
        self._samples: dict[int, Tensor] = {}
        self._moved: list[Tensor] = []

    def before(self, optimizer: Any, ledger: Ledger) -> None:
        groups = [group for group in optimizer.param_groups if group["params"]]
        self.update.rates += tuple(float(group["lr"]) for group in groups if group.get("lr") is not None)
        for group in groups:
            settings = {key: group[key] for key in sorted(group.keys() - {"params", "lr", "initial_lr"})}
            self._state["settings"] += [value for _, value in leaves(settings) if type(value) is float]
        for holder in parameters_of(optimizer):
            for key, value in leaves(optimizer.state.get(holder, {})):
                if isinstance(value, Tensor | int | float):
                    seen = digest(value) if isinstance(value, Tensor) and value.dim() else float(value)
                    self._state[key].append(seen)
        new = [holder for holder in parameters_of(optimizer) if id(holder) not in self.holders]
        self.holders |= {id(holder): holder for holder in new}
        self._digests["before"] += map(self._digest_of_weights, new)
        self._samples |= {id(each): sample(each, 256) for each in new if each.dtype in LOW_PRECISION}
        if self.engine is None:
            loose = (each for each in enumerate(new) if id(each[1]) not in self._by_holder and not is_dtensor(each[1]))
            self.update.loose |= {f"the optimizer's tensor {number + 1}": digest(each) for number, each in loose}
        self._read_gradients(new, ledger)

    def _digest_of_weights(self, holder: Tensor) -> r.Digest:
        """Without the padding between ZeRO-3's shards, which DeepSpeed 0.17 leaves uninitialized."""
        fragments = zero.fragments(self.engine, holder) if self.engine is not None else ()
        return digest_of([digest(each.within(holder)) for each in fragments] or [digest(holder)])

    def read_gradients_again(self, ledger: Ledger) -> None:
        """After a closure, which makes them inside the step."""
        self.update.usage, self.update.gradient_marks, self._digests["gradient"] = r.Usage(), (), []
        self._read_gradients(list(self.holders.values()), ledger)

    def _read_gradients(self, holders: list[Tensor], ledger: Ledger) -> None:
        gradients = [local(holder.grad) for holder in holders if holder.grad is not None]
        self.update.has_gradient = self.update.has_gradient or any(each.any() for each in gradients)
        self._digests["gradient"] += map(digest, gradients)
        self.update.gradient_marks += tuple(float(sample(each).abs().sum()) for each in gradients)
        self.update.is_low_precision |= any(each.dtype in LOW_PRECISION for each in gradients)
        parameters = [each for holder in holders for each in self._by_holder.get(id(holder), ())]
        self._read_activity(holders)
        if self.engine is None:
            ledger.read(parameters, self.update.usage)
        if self._is_replayed:
            self.update.gradients = (self.update.gradients or {}) | shares(parameters)
            for holder in holders if self.engine is not None else ():
                self.update.gradients |= self._shares_in(holder)

    def _read_activity(self, holders: list[Tensor]) -> None:
        for holder in holders:
            own = (each for each in self._by_holder.get(id(holder), ()) if each.name not in self._active)
            parts = [(each, (gradient_of(each) or [None])[0]) for each in own]
            if self.engine is not None and (flat := holder.grad) is not None:
                for fragment in zero.fragments(self.engine, holder):
                    parts += [(x, fragment.within(flat)) for x in self._by_holder.get(id(fragment.parameter), ())]
            for each, values in parts:
                if each.holder.requires_grad and each.name not in self._active:
                    (self.update.active if values is not None and values.any() else self.update.idle).add(each.name)

    def _shares_in(self, flat: Tensor) -> dict[str, r.Share]:
        if flat.grad is None:
            return {}
        found = {}
        for fragment in zero.fragments(self.engine, flat):
            for parameter in self._by_holder.get(id(fragment.parameter), ()):
                values = fragment.within(flat.grad)
                found[parameter.name] = r.Share(fragment.team, sketch(values, parameter.layout.shape, fragment.span))
        return found

    def after(self, optimizer: Any) -> None:
        for holder in parameters_of(optimizer):
            self._digests["after"].append(self._digest_of_weights(holder))
            if (earlier := self._samples.pop(id(holder), None)) is not None and holder.grad is not None:
                moved, has_gradient = earlier != sample(holder, 256), sample(holder.grad, 256) != 0
                self._moved.append(moved[has_gradient] if moved.shape == has_gradient.shape else moved)

    def finish(self, owner: Any, optimizers: Iterable[Any]) -> None:
        update = self.update
        update.state = {key: digest_of(values) for key, values in self._state.items()}
        update.before, update.gradient, update.after = (
            digest_of(self._digests[key]) for key in ("before", "gradient", "after")
        )
        if self._moved and len(moved := torch.cat(self._moved)):
            update.share_moved = float(moved.double().mean())
        own = zero.trained_by(owner) or list(self.holders.values()) if self.engine else parameters_of(owner)
        held = {id(holder) for holders in (own, *map(parameters_of, optimizers)) for holder in holders}
        idle = (each for each in own if id(each) not in self._by_holder and each.grad is None and each.requires_grad)
        unheld = (each for each in self._parameters if id(each.holder) not in held and each.holder.grad is not None)
        twice = (key for key, count in collections.Counter(map(id, own)).items() if count > 1)
        update.coverage = r.Coverage(
            held=sum(len(self._by_holder.get(key, ())) for key in set(map(id, own))),
            unheld={each.name: each.layout.shape for each in unheld},
            orphans=[tuple(each.shape) for each in idle],
            doubled=[each.name for key in twice for each in self._by_holder.get(key, ())],
        )
