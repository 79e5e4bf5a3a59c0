"""Lets a stream of `datasets` rebuild its shuffle buffer from a state that does not hold the buffer's examples.

Each time the shuffle draws, we mark where its source and its generator stand, and how many examples it holds. Once all
those examples have left the buffer, what they were no longer matters. So a resume starts the library's own shuffle at
the last such mark, with blanks for them, and passes over what it has yielded since. That reads some ten buffers' worth.

A shuffle keeps its record in its source's state, with which other stages copy it. `state_dict()` moves the records to
one key at the top, since unpatched `datasets` refuses a key that it does not know anywhere else.
"""

from __future__ import annotations

import collections
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy

from safe_modules._runtime.events import Reporter, deliberate
from safe_modules._runtime.state import Slot

KEY, VERSION = "safe_modules_shuffle", 1
_BLANK = -1

_starts: Slot[tuple[str, dict[str, Any]]] = Slot("shuffle_start")
"""A shuffle's own key, and its source's state before anything is read."""


class _Record(NamedTuple):
    settings: list[Any]
    mark: dict[str, Any]
    yielded: int

    def __deepcopy__(self, memo: Any) -> _Record:
        return self  # An interleave copies its sources' states at every example.


def _plain(value: Any) -> Any:
    """A copy that `weights_only` loads."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value.tolist() if isinstance(value, numpy.ndarray) else value


def add_record(shuffle: Any, state: dict[str, Any]) -> None:
    key = f"{KEY}_{sum(name.startswith(KEY) for name in state)}"  # Shuffles in a row share one state.
    _starts.set(shuffle, (key, copy.deepcopy(state)))
    state[key] = None


def loses_nothing(shuffle: Any, state: dict[str, Any]) -> bool:
    if (start := _starts.get(shuffle)) is None:
        return False
    return state.get(start[0]) is not None or {key: state.get(key) for key in start[1]} == start[1]


def with_records_on_top(state: dict[str, Any]) -> dict[str, Any]:
    # Empty ones too, since a stage may load an older state over a newer one.
    records = _plain(list(_take_records(state, [])))
    return state | {KEY: {"version": VERSION, "records": records}} if any(each for _, each in records) else state


def _take_records(state: Any, path: list[Any]) -> Iterator[tuple[list[Any], Any]]:
    for key, value in list(state.items() if isinstance(state, dict) else enumerate(state)):
        if isinstance(key, str) and key.startswith(KEY):
            yield [*path, key], state.pop(key)
        elif isinstance(value, dict | list):
            yield from _take_records(value, [*path, key])


def with_records_in_place(state: dict[str, Any]) -> dict[str, Any]:
    if KEY not in state:
        return state
    state = copy.deepcopy(state)
    saved = state.pop(KEY)
    if saved["version"] > VERSION:
        raise deliberate(ValueError(f"this stream's state has format {saved['version']}, and we read up to {VERSION}"))
    for (*path, key), record in saved["records"]:
        owner = state
        for step in path:
            owner = owner[step]
        owner[key] = record and _Record(*record)
    return state


def follow(shuffle: Any, iterate: Callable[[Any], Iterator[Any]], in_tables: bool, report: Reporter) -> Iterator[Any]:
    """Yield what `iterate(shuffle)` does, which is the library's own pass."""
    state, start = shuffle._state_dict, _starts.get(shuffle)
    if start is None or not state or start[0] not in state:
        return iterate(shuffle)
    key, at_start = start
    settings, record = [shuffle.buffer_size, in_tables], state[key]
    run = (_TableRun if in_tables else _Run)(shuffle, list(at_start))
    saved = run.source_state()
    if record is not None and list(record[0]) == settings:
        run.rewind(record[1])
        return _rebuilt(run, run.outputs(iterate, key, settings), record[2] - record[1]["yielded"], saved, report)
    if saved | {"type": None} != at_start | {"type": None}:
        report.warn(
            f"this stream's saved state does not describe its shuffle buffer, so up to {shuffle.buffer_size} examples "
            "are left out of this pass. Later states will."
        )
    return run.outputs(iterate, key, settings)


def _rebuilt(run: _Run, outputs: Iterator[Any], count: int, saved: dict[str, Any], report: Reporter) -> Iterator[Any]:
    for _ in range(count):
        next(outputs, None)
    if _rows_read(run.source_state()) == _rows_read(saved):
        report.repaired("rebuilt a stream's shuffle buffer, whose examples its saved state leaves out")
    else:
        report.warn(
            "what comes before this stream's shuffle has changed since its state was saved, so some examples near "
            "that position are repeated or left out."
        )
    yield from filter(None, outputs)  # Blanks come out only under another release's shuffle.


def _rows_read(state: Any) -> list[Any]:
    """Where the sources stand. A stage that reads ahead is asked for the state to which it would go back."""
    if state is None:
        return []
    for name in ("previous_states", "ex_iterables"):
        if name in state:
            return list(map(_rows_read, state[name]))
    inner = state.get("previous_state") or state.get("examples_iterable")
    return _rows_read(inner) if inner else [state.get("shard_idx"), state.get("shard_example_idx")]


class _Run:
    """One pass of a shuffle, for which it stands in as both the source and the generator."""

    def __init__(self, shuffle: Any, source_keys: list[str]) -> None:
        self._shuffle, self._source_keys = shuffle, source_keys
        self._generator = copy.deepcopy(shuffle.generator)
        self._held = self._yielded = 0
        self._can_mark = False
        self._marks = collections.deque([self._mark()])
        self._first = 0
        """The number of the oldest of `_marks`. An example is tagged with that of the last one before it was read."""
        self._waiting: collections.Counter[int] = collections.Counter()

    def source_state(self) -> dict[str, Any]:
        return copy.deepcopy({key: self._shuffle._state_dict[key] for key in self._source_keys})

    def _mark(self) -> dict[str, Any]:
        generator = self._generator.bit_generator.state
        return {"source": self.source_state(), "generator": generator, "held": self._held, "yielded": self._yielded}

    def rewind(self, mark: dict[str, Any]) -> None:
        _overwrite(self._shuffle._state_dict, mark["source"])
        self._generator.bit_generator.state = mark["generator"]
        self._held, self._yielded, self._marks[0] = mark["held"], mark["yielded"], mark

    def outputs(self, iterate: Callable[[Any], Any], key: str, settings: list[Any]) -> Iterator[Any]:
        state, twin = self._shuffle._state_dict, copy.copy(self._shuffle)
        twin.ex_iterable, twin.generator = self, _Draws(self._generator, self._before_a_draw)
        for tagged in iterate(twin):
            output = self._untag(tagged)
            self._yielded += 1
            while len(self._marks) > 1 and not self._waiting[self._first]:
                del self._waiting[self._first]
                self._marks.popleft()
                self._first += 1
            state[key] = _Record(settings, self._marks[0], self._yielded)
            yield output

    def _before_a_draw(self) -> None:
        if self._can_mark:
            self._marks.append(self._mark())

    def _tag(self, count: int) -> int:
        tag = self._first + len(self._marks) - 1
        self._waiting[tag] += count
        self._held += count
        self._can_mark = True
        return tag

    def __iter__(self) -> Iterator[Any]:
        yield from itertools.repeat((_BLANK, None), self._held)
        for example in self._shuffle.ex_iterable:
            yield self._tag(1), example
        self._can_mark = False

    def _untag(self, tagged: Any) -> Any:
        tag, example = tagged
        self._waiting[tag] -= 1
        self._held -= 1
        return example


class _TableRun(_Run):
    """The same for Arrow's tables, in which the tag is a column."""

    def iter_arrow(self) -> Iterator[Any]:
        blanks = self._held
        for key, table in self._shuffle.ex_iterable.iter_arrow():
            if blanks and len(table):
                yield key, table.take([0] * blanks).append_column(KEY, [numpy.full(blanks, _BLANK)])
                blanks = 0
            yield key, table.append_column(KEY, [numpy.full(len(table), self._tag(len(table)))])
        self._can_mark = False

    def _untag(self, tagged: Any) -> Any:
        key, table = tagged
        self._waiting.subtract(table[KEY].to_numpy().tolist())
        self._held -= len(table)
        return key, table.drop_columns(KEY)


class _Draws:
    """A generator that says when it is about to be used."""

    def __init__(self, generator: Any, listener: Callable[[], None]) -> None:
        self._generator, self._listener = generator, listener

    def __deepcopy__(self, memo: Any) -> _Draws:
        return self

    def __getattr__(self, name: str) -> Any:
        self._listener()
        return getattr(self._generator, name)


def _overwrite(live: Any, saved: Any) -> Any:
    """In place, since each stage of the stream holds on to its own part."""
    if isinstance(live, dict) and isinstance(saved, dict):
        live.update({key: _overwrite(live.get(key), value) for key, value in saved.items()})
    elif isinstance(live, list) and isinstance(saved, list) and len(live) == len(saved):
        live[:] = map(_overwrite, live, saved)
    else:
        return copy.deepcopy(saved)
    return live
