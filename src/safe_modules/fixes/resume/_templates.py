"""Makes an optimizer's state dict ask a distributed checkpoint for what the checkpoint holds.

`dcp.load` fills the entries that it is handed. A new optimizer's state dict has too few, or, after torch's dummy
step, too many. A state dict does not say how its parameters are sharded, so each is noted when it is handed out.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from safe_modules._runtime.events import deliberate
from safe_modules._runtime.state import Slot

Path = tuple[Any, ...]


class _Handout(NamedTuple):
    groups: list[dict[str, Any]]
    """Recognises the state dict. Holding its `state` would keep tensors alive."""

    state_id: int
    may_be_rebuilt: bool
    """A subclass's `state_dict` may yet put another `state` in its place, as bitsandbytes' does."""

    while_empty: list[Any]
    """The state dict itself, until it is filled. An empty `state` that was rebuilt looks like the caller's own."""

    had_state: frozenset[Any]
    had_settings: list[frozenset[str]]
    """What the caller has removed from these two since is left out on purpose."""

    parameters: dict[Any, int | None]
    """Their ids, by their keys in the state dict. `None` where the state is wanted whole, for FSDP1 to shard.

    A weak reference would make `swap_tensors`, and so `Module.to` of a sharded model, refuse the parameter.
    """


_handouts: Slot[deque[_Handout]] = Slot("handouts")
_given_initial_lr: Slot[list[dict[str, Any]]] = Slot("given_initial_lr")
"""For an optimizer with no scheduler yet, the groups of its state dict that a load is filling."""
_loaded_groups: Slot[list[dict[str, Any]]] = Slot("loaded_groups")
"""Copies of those, from before the script can edit them."""


def note_handout(optimizer: Optimizer, state_dict: Any, parameters: Mapping[Any, Tensor]) -> None:
    if not _is_optimizers(state_dict):
        return
    state, groups = state_dict["state"], state_dict["param_groups"]
    keys = (key for group in groups for key in group.get("params", ()))
    by_key = {key: id(parameters[key]) if key in parameters else None for key in keys}
    had_state = frozenset(key for key, entries in state.items() if not isinstance(entries, dict) or entries)
    may_be_rebuilt = type(optimizer).state_dict is not Optimizer.state_dict
    while_empty = [state_dict] if may_be_rebuilt and not state else []
    handout = _Handout(groups, id(state), may_be_rebuilt, while_empty, had_state, list(map(frozenset, groups)), by_key)
    _handouts.ensure(optimizer, lambda: deque(maxlen=8)).append(handout)


def note_numbered_handout(optimizer: Optimizer, state_dict: Any) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    # FSDP1's shards pass for whole tensors, so a checkpoint of this state dict holds only one rank's.
    fsdp = sys.modules.get("torch.distributed.fsdp._common_utils")
    if fsdp is None or not any(map(fsdp._is_fsdp_flattened, parameters)):
        note_handout(optimizer, state_dict, dict(enumerate(parameters)))


def load_has_ended() -> None:
    for optimizer, groups in _given_initial_lr.items():
        _loaded_groups.set(optimizer, list(map(dict, groups)))
        _given_initial_lr.pop(optimizer)


def schedule_begins(optimizer: Optimizer) -> None:
    """A new schedule starts from a rate that the script has set since the load, but `initial_lr` would override it."""
    for group, loaded in zip(optimizer.param_groups, _loaded_groups.pop(optimizer) or (), strict=False):
        # By identity, since some schedulers set their own first.
        if "initial_lr" in loaded and group.get("initial_lr") is loaded["initial_lr"] and group["lr"] != loaded["lr"]:
            del group["initial_lr"]


def _is_optimizers(value: Any) -> bool:
    return (
        isinstance(value, Mapping)
        and isinstance(value.get("state"), dict)
        and isinstance(value.get("param_groups"), list)
    )


def _leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """An optimizer's state dict counts as one."""
    if isinstance(value, Mapping) and not _is_optimizers(value):
        for key, item in value.items():
            yield from _leaves(item, (*path, str(key)))
    elif isinstance(value, list):
        for position, item in enumerate(value):
            yield from _leaves(item, (*path, position))
    else:
        yield path, value


class Completion:
    """Creating one adapts, in place, every optimizer's state dict within `state_dict` to the checkpoint."""

    def __init__(self, state_dict: Any, metadata: Any, *, is_partial: bool) -> None:
        self.changed: list[str] = []
        self.unknown: list[str] = []
        """State dicts that will stay without the saved state, because no optimizer is known to have made them."""
        self.paths: dict[str, Path] = {}
        """Where values belong. The planner would file those that are not tensors under "0" rather than 0."""
        self._metadata = metadata
        self._is_partial = is_partial
        self._handouts = {id(each.groups): (owner, each) for owner, some in _handouts.items() for each in some}
        leaves, places = dict(_leaves(state_dict)), set(map(tuple, (metadata.planner_data or {}).values()))
        self._has_new_tensors = any(isinstance(each, Tensor) and path not in places for path, each in leaves.items())
        templates = {path: each for path, each in leaves.items() if _is_optimizers(each)}
        saved: dict[Path, dict[Path, str]] = {prefix: {} for prefix in templates}
        for length in set(map(len, templates)):
            for key, path in (metadata.planner_data or {}).items():
                if (prefix := tuple(path[:length])) in saved and len(prefix) == length:
                    saved[prefix][tuple(path[length:])] = key
        for prefix, template in templates.items():
            if any(path[:1] == ("param_groups",) for path in saved[prefix]):
                self._complete(prefix, template, saved[prefix])

    def _complete(self, prefix: Path, template: Any, saved: dict[Path, str]) -> None:
        label = ".".join(map(str, prefix)) or "the state dict"
        state, groups = template["state"], template["param_groups"]
        saved_state: dict[str, dict[Path, str]] = {}
        for path, key in saved.items():
            if path[0] == "state" and len(path) > 1:
                saved_state.setdefault(path[1], {})[path[2:]] = key
        optimizer, handout = self._handouts.get(id(groups), (None, None))
        if optimizer is None or handout is None:
            if saved_state and not state:
                self.unknown.append(label)
            return
        is_the_empty_one = bool(handout.while_empty) and handout.while_empty.pop() is template
        is_rebuilt = handout.may_be_rebuilt and (
            state.keys() <= handout.parameters.keys() if state else is_the_empty_one
        )
        if not (id(state) == handout.state_id or is_rebuilt) or len(groups) != len(handout.had_settings):
            return
        keys = {str(key): key for key in handout.parameters}
        if keys and not keys.keys() & saved_state.keys() and any(() not in s for s in saved_state.values()):
            if self._is_partial:  # As when only a new adapter is trained.
                return
            raise deliberate(
                ValueError(
                    f"the checkpoint has the state of {label} under keys such as {next(iter(saved_state))!r}, but the "
                    f"state dict to fill has keys such as {next(iter(keys.values()))!r}. Make it with the function "
                    "that made the saved one: optimizer.state_dict() or get_optimizer_state_dict()."
                )
            )
        members = {id(each): (each, group) for group in optimizer.param_groups for each in group["params"]}
        if self._is_partial and self._may_be_renumbered(handout, members, saved_state):
            return
        changed = self._add_settings(handout, saved)
        if changed and not any("initial_lr" in each for each in handout.had_settings):
            _given_initial_lr.set(optimizer, groups)
        for name, key in keys.items():
            if name in saved_state:
                if key not in handout.had_state:
                    parameter, group = members.get(handout.parameters[key] or 0, (None, None))
                    state[key], changed = self._new_state(optimizer, group, parameter, saved_state[name]), True
                if key in state:
                    self.paths |= {k: (*prefix, "state", key, *place) for place, k in saved_state[name].items()}
            elif state.get(key) and not self._is_partial:
                del state[key]  # It had had no gradient when the checkpoint was saved.
                changed = True
        for name, entries in saved_state.items():
            if () in entries and name not in state and name not in handout.had_state:
                state[name] = self._placeholder(entries[()])  # Such as a step count for the whole optimizer.
                changed = True
        if changed:
            self.changed.append(label)

    def _may_be_renumbered(self, handout: _Handout, members: dict[int, Any], saved_state: dict[str, Any]) -> bool:
        """A name identifies its parameter. A number may be another's once the model has changed."""
        for key, identity in handout.parameters.items():
            if isinstance(key, int) and identity in members:
                shapes = set(map(self._shape, saved_state.get(str(key), {}).values())) - {()}
                if self._has_new_tensors or (shapes and members[identity][0].shape not in shapes):
                    return True
        return False

    def _shape(self, key: str) -> tuple[int, ...]:
        return getattr(self._metadata.state_dict_metadata[key], "size", ())

    def _add_settings(self, handout: _Handout, saved: dict[Path, str]) -> bool:
        from safe_modules.checkpoint._saved_optimizer import assign

        known = {number: had | handout.groups[number].keys() for number, had in enumerate(handout.had_settings)}
        changed = False
        for path, key in saved.items():
            if path[0] == "param_groups" and len(path) > 2 and path[1] in known and path[2] not in known[path[1]]:
                assign(handout.groups[path[1]], path[2:], self._placeholder(key))
                changed = True
        return changed

    def _new_state(self, optimizer: Optimizer, group: Any, parameter: Tensor | None, saved: dict[Path, str]) -> Any:
        from torch.distributed.tensor import DTensor

        from safe_modules.checkpoint._rehearsal import rehearse
        from safe_modules.checkpoint._saved_optimizer import assign

        entries: Any = {}
        shapes = set(map(self._shape, saved.values()))
        rehearsed: Any = None
        if isinstance(parameter, DTensor) and not shapes <= {(), parameter.shape}:
            # Only the optimizer knows how it shards a factored moment.
            rehearsed = rehearse(optimizer, group, parameter)
        for place, saved_key in saved.items():
            like = None if place == ("step",) else parameter
            entries = assign(entries, place, self._placeholder(saved_key, lookup(rehearsed, place), like))
        return entries

    def _placeholder(self, key: str, *layouts: Any) -> Tensor | None:
        saved = self._metadata.state_dict_metadata[key]
        if not hasattr(saved, "size"):
            return None
        for layout in layouts:
            if isinstance(layout, Tensor) and layout.shape == saved.size:
                return torch.empty_like(layout, dtype=saved.properties.dtype, requires_grad=False)
        return torch.empty(saved.size, dtype=saved.properties.dtype, device="cpu")


def lookup(tree: Any, place: Path) -> Any:
    """The value at `place` in nested dicts and lists, or `None`."""
    try:
        for step in place:
            tree = tree[step]
    except (LookupError, TypeError):
        return None
    return tree
