"""The user's own optimizer, on whole parameters."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from safe_modules._check import copying
from safe_modules._check.replay.plan import Gap, UpdateOutcome, UpdateTask
from safe_modules._check.tensors import Store, drawn, random_states

Gradients = Callable[[int, str], Tensor | None]
"""By the step's place among the job's updates, and the parameter."""


class UpdateReplayer:
    def __init__(self, store: Store, task: UpdateTask, replayed: dict[tuple[int, str], Tensor]) -> None:
        """`replayed` has the gradients of one process, for a library that has the clip inside its step."""
        self._store, self._task, self._replayed = store, task, replayed
        self._names = list(dict.fromkeys(name for step in task.steps.values() for name in step.parameters))

    def replay(self) -> UpdateOutcome:
        devices = (each[0].device for step in self._task.steps.values() for each in step.parameters.values())
        states = random_states(device := torch.device(next(devices)))
        together = self._moves(self._names, self._as_given)
        found = UpdateOutcome(draws=drawn(states, random_states(device)) is not None)
        from_replay = self._moves(self._names, self._clipped) if self._replayed else {}
        for (place, name), move in together.items():
            pieces = self._task.steps[place].parameters[name]
            before, after = (self._store.whole([getattr(x, side) for x in pieces]) for side in ("before", "after"))
            actual = after.float() - before.float()
            found.gaps[place, name] = Gap(
                size=float(move.norm()),
                actual=float(actual.norm()),
                error=float((actual - move).norm()),
                rounding=float(before.float().norm()) * torch.finfo(before.dtype).eps,
                error_from_replay=float((actual - from_replay[place, name]).norm()) if from_replay else None,
            )
        # The job's optimizer had other parameters too, which matters only to one that looks at all of them together.
        if not all(step.is_whole for step in self._task.steps.values()):
            alone = {key: move for name in self._names for key, move in self._moves([name], self._as_given).items()}
            is_apart = all(torch.allclose(alone[key], move, rtol=0.01, atol=0) for key, move in together.items())
            found.couples_parameters = len(self._names) < 2 or not is_apart
        return found

    def _as_given(self, place: int, name: str) -> Tensor | None:
        stored = [each.gradient for each in self._task.steps[place].parameters[name] if each.gradient]
        return self._store.whole(stored) if stored else None

    def _clipped(self, place: int, name: str) -> Tensor | None:
        norm = sum(float(each.norm()) ** 2 for (at, _), each in self._replayed.items() if at == place) ** 0.5
        limit, gradient = self._task.steps[place].engines_limit, self._replayed.get((place, name))
        return gradient * (limit / norm) if gradient is not None and limit and norm > limit else gradient

    def _moves(self, names: Collection[str], gradients: Gradients) -> dict[tuple[int, str], Tensor]:
        """Each step starts from the job's weights, and from the state that the replay's own steps have left."""
        kind, attributes = self._load(next(iter(self._task.steps.values())).optimizer)
        optimizer = object.__new__(kind)
        vars(optimizer).update(attributes, state=collections.defaultdict(dict))
        parameters: dict[str, Tensor] = {}
        found: dict[tuple[int, str], Tensor] = {}
        for place, step in self._task.steps.items():
            groups: dict[str, dict[str, Any]] = {}
            starts = {}
            for name in (each for each in names if each in step.parameters):
                first = step.parameters[name][0]
                starts[name] = self._store.whole([each.before for each in step.parameters[name]]).to(first.device)
                if name not in parameters:
                    parameters[name] = nn.Parameter(torch.empty_like(starts[name]))
                    flags, optimizer.state[parameters[name]] = self._load(first.own)
                    vars(parameters[name]).update(flags)
                parameters[name].data.copy_(starts[name])
                gradient = gradients(place, name)
                parameters[name].grad = None if gradient is None else gradient.to(starts[name], copy=True)
                group = groups.setdefault(first.group, self._load(first.group) | {"params": []})
                group["params"].append(parameters[name])
            # Such as the scale, and the sign of an overflow, which a loss scaler gives to a fused optimizer.
            vars(optimizer).update(
                {key: x for key, x in self._load(step.optimizer)[1].items() if isinstance(x, Tensor)}
            )
            optimizer.param_groups = list(groups.values())
            if groups:
                optimizer.step()
            found |= {(place, key): (parameters[key].data.float() - each.float()).cpu() for key, each in starts.items()}
        return found

    def _load(self, key: str) -> Any:
        def tensor(key: str, device: str, _: bool) -> Tensor | None:
            return self._store.get(key).to(device, copy=True) if key else None

        return copying.loads(self._store.get_bytes(key), tensor)
