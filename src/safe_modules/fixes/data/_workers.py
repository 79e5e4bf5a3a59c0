"""Has a loader's workers send their generators' states along with each batch, and gives them back to new workers.

Workers take turns, so the batches that the program has had show which read of each worker comes next.
"""

from __future__ import annotations

import collections
import copy
import functools
import os
import pickle
import random
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import get_worker_info

from safe_modules._runtime.functions import closure_of
from safe_modules.fixes.data import _randomness

States = list[dict[str, Any] | None]
"""For each worker, its `seed`, its `reads` in the pass, and its `generators` then. `None` is a new worker."""

_OBJECTS_SEARCHED, _LONGEST_LIST_SEARCHED = 1000, 64

_logs: weakref.WeakValueDictionary[bytes, Log] = weakref.WeakValueDictionary()


class Log:
    """The latest states of one set of workers, in the main process."""

    def __init__(self, workers: int, depth: int, at_start: States | None = None) -> None:
        self.token, self.at_start = os.urandom(16), at_start or [None] * workers
        _logs[self.token] = self
        self._received = [collections.deque[tuple[int, bytes]](maxlen=depth) for _ in range(workers)]
        self._earlier_reads = [0] * workers
        self._seeds = [state and state["seed"] for state in self.at_start]
        for received, state in zip(self._received, self.at_start, strict=True):
            received.extend([(state["reads"], _pack(state["generators"]))] if state else [])

    def receive(self, worker: int, seed: Any, reads: int, packed: bytes) -> None:
        self._seeds[worker] = seed
        self._received[worker].append((reads, packed))

    def _reads(self) -> list[int]:
        return [each[-1][0] - earlier if each else 0 for each, earlier in zip(self._received, self._earlier_reads)]  # noqa: B905

    def _state(self, worker: int, reads: int) -> dict[str, Any] | None:
        packed = dict(self._received[worker].copy()).get(reads + self._earlier_reads[worker])
        return {"seed": self._seeds[worker], "reads": reads, "generators": _unpack(packed)} if packed else None

    def after(self, reads: int) -> States:
        """When the loader had made that many reads. A worker whose stream has ended leaves its turns to the others."""
        limits = self._reads()
        shares = [0] * len(limits)
        while reads and (active := [worker for worker, limit in enumerate(limits) if shares[worker] < limit]):
            turns = max(min(reads // len(active), *(limits[worker] - shares[worker] for worker in active)), 1)
            for worker in active[:reads]:
                shares[worker] += turns
            reads -= turns * len(active[:reads])
        return [self._state(worker, share) for worker, share in enumerate(shares)]

    def but_for_first_draws(self, states: States) -> States:
        """A generator that stands still between batches goes back to the pass's start.

        A stream may have shuffled with it as it began, and does so again before it goes to its saved position.
        """
        result = []
        for state, start, received, earlier in zip(states, self.at_start, self._received, self._earlier_reads):  # noqa: B905
            seen = [_unpack(each) for reads, each in received.copy() if reads > earlier + (start or {}).get("reads", 0)]
            if state is not None and len(seen) > 1:
                own = state["generators"].items()
                moving = {
                    name: each for name, each in own if not _randomness.are_equal(seen[0].get(name), seen[-1].get(name))
                }
                state = state | {"generators": (start or {}).get("generators", {}) | moving}
            result.append(state)
        return result

    def for_next_pass(self) -> States:
        """Persistent workers carry their generators on."""
        states = (self._state(worker, reads) for worker, reads in enumerate(self._reads()))
        return [state and state | {"reads": 0} for state in states]

    def begin_next_pass(self) -> None:
        """Call it once all of the last pass's batches have arrived, and before any of the next is asked for."""
        self.at_start = self.for_next_pass()
        self._earlier_reads = [each[-1][0] if each else 0 for each in self._received]

    def show_draws(self) -> bool:
        states = ([_unpack(packed) for _, packed in each.copy()] for each in self._received)
        return any(not _randomness.are_equal(each[0], other) for each in states for other in each[1:])


class Sender:
    """Runs in each worker: `start` in place of `worker_init_fn`, and itself in place of `collate_fn`."""

    def __init__(self, log: Log, collate: Any, init: Any, jump: tuple[int, States] | None = None) -> None:
        """`jump` has the states that the workers take on after that many reads each."""
        self._token, self._at_start, self._jump = log.token, log.at_start, jump
        self._collate, self._init = collate, init
        self._reads = 0
        self._own: dict[str, Any] = {}
        self._undrawn: dict[str, bytes] = {}
        self._has_read = False

    def start(self, worker: int) -> None:
        if (state := self._at_start[worker]) is not None:  # Datasets derive their own seeds from these two.
            object.__setattr__(get_worker_info(), "seed", state["seed"])
            torch.default_generator.manual_seed(state["seed"])
            random.seed(state["seed"])
        if self._init is not None:
            self._init(worker)
        self._find_generators()
        self._undrawn = {name: _pack({name: each}) for name, each in _randomness.states_of(self._own).items()}
        self._take_on(state)

    def _find_generators(self) -> None:
        self._own = _generators_in({"dataset": get_worker_info().dataset, "collate_fn": self._collate})  # type: ignore[union-attr]

    def _take_on(self, state: dict[str, Any] | None) -> None:
        if state is not None:
            self._reads = state["reads"]
            _randomness.set_states(_randomness.GLOBAL | self._own, state["generators"])

    def _restore_lazy_generators(self, examples: Any, states: _randomness.State) -> None:
        """A collator may create its own at its first call, as transformers' do when they are given a seed."""
        if missing := {name for name in states.keys() - self._own.keys() if name.startswith("collate_fn")}:
            with _randomness.kept(self._own):
                self._collate(copy.deepcopy(examples))
            self._find_generators()
            _randomness.set_states(self._own, {name: states[name] for name in missing})

    def __call__(self, examples: Any) -> _Parcel:
        info: Any = get_worker_info()
        if not self._has_read and (state := self._at_start[info.id]) is not None:
            self._restore_lazy_generators(examples, state["generators"])
        batch, worker = self._collate(examples), info.id
        self._reads += 1
        if not self._has_read:  # Some are created at their first use.
            self._has_read = True
            self._find_generators()
        if self._jump is not None and self._reads == self._jump[0]:
            self._take_on(self._jump[1][worker])
            self._jump = None
        # One that was never drawn from may only hold a seed, which the script is free to change at a restart.
        own = _randomness.states_of(self._own).items()
        drawn = {name: state for name, state in own if _pack({name: state}) != self._undrawn.get(name)}
        return _Parcel(batch, self._token, worker, info.seed, self._reads, _pack(_randomness.global_state() | drawn))


class _Parcel:
    """Unpickles as the bare batch, so the main process never has one: not even a thread that pins memory."""

    def __init__(self, *contents: Any) -> None:
        self._contents = contents

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _open, self._contents


def _open(batch: Any, token: bytes, *state: Any) -> Any:
    if (log := _logs.get(token)) is not None:
        log.receive(*state)
    return batch


def _pack(states: _randomness.State) -> bytes:
    """A tensor would be sent through shared memory, with a file descriptor of its own."""
    return pickle.dumps({n: s.numpy().tobytes() if isinstance(s, torch.Tensor) else s for n, s in states.items()})


def _unpack(packed: bytes) -> _randomness.State:
    return {
        name: torch.frombuffer(bytearray(state), dtype=torch.uint8)
        if type(state) is bytes
        else _randomness.storable(state)
        for name, state in pickle.loads(packed).items()
    }


def _generators_in(roots: dict[str, Any]) -> dict[str, Any]:
    """By their paths. It runs none of the user's code."""
    found, seen, pending = {}, set[int](), collections.deque(roots.items())
    while pending and len(seen) < _OBJECTS_SEARCHED:
        path, value = pending.popleft()
        if id(value) not in seen and type(value) not in (str, bytes, int, float, bool):
            seen.add(id(value))
            if _randomness.is_generator(value):
                found[path] = value
            else:
                pending.extend((f"{path}.{name}", part) for name, part in _parts(value) if type(name) in (str, int))
    return found


def _parts(value: Any) -> Any:
    kind = type(value)
    if kind in (list, tuple, dict):
        return () if len(value) > _LONGEST_LIST_SEARCHED else value.items() if kind is dict else enumerate(value)
    if kind is functools.partial:
        return enumerate((value.func, value.args, value.keywords))
    if kind is types.MethodType:
        return enumerate([value.__self__])
    if kind is types.FunctionType:
        return enumerate(closure_of(value))
    if issubclass(kind, type | types.ModuleType):
        return ()
    try:
        return object.__getattribute__(value, "__dict__").items()
    except AttributeError:
        return ()
