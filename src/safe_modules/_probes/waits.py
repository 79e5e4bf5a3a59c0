"""What a thread of this rank is waiting in, as seen from another thread.

torch's Flight Recorder has the unfinished collectives, those of C++ code too. Where it is off, or does not record the
call, the thread's stack must do. On NCCL that thread does not wait in the collective, but wherever it next needs the
device.
"""

from __future__ import annotations

import contextlib
import datetime
import gc
import linecache
import math
import os
import pickle
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from safe_modules._probes.deadlock import POINT_TO_POINT, Collective, Wait
from safe_modules._probes.models import collective_count, compact
from safe_modules._runtime import events
from safe_modules._runtime.store import backend_names, stores_of, timeout_of

_TORCH = torch.__path__[0] + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_C10D = dist.distributed_c10d.__file__
_CALLS = re.compile(
    r"all_reduce|broadcast|barrier|reduce|gather|scatter|send|recv"
    r"|(all_gather|reduce_scatter|all_to_all)(_into_tensor|_tensor|_single)?"
)
_NEEDS_THE_DEVICE = re.compile(r"\.(item|cpu|cuda|to|tolist|synchronize)\(|\b(float|isnan|isinf|isfinite)\(")
_WAITS_ON_A_HANDLE = re.compile(r"(?<!\bos)\.wait\(\)")
_PLUMBING = re.compile(r"\bcomm\b|wrap|decorat")
_PHASES = {
    "_engine_run_backward": "backward",
    "_next_data": "a DataLoader",
    "_call_impl": "forward",
    "_new_process_group_helper": "new_group",
}
_WAIT_ONLY_FOR_COLLECTIVES = (
    *("autograd", "nn/parallel", "_ops.py"),
    *("distributed/fsdp", "distributed/tensor", "distributed/utils", "distributed/_functional_collectives"),
)
_LONGEST_GAP_SECONDS = 5
"""A longer one between two looks means that the process was suspended, and its peers too."""


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    def is_in(self, *parts_of_torch: str) -> bool:
        return self.file.startswith(tuple(_TORCH + part.replace("/", os.sep) for part in parts_of_torch))


class Stack(NamedTuple):
    frames: tuple[Frame, ...] = ()
    """The innermost first."""

    group: str | None = None
    timeout: datetime.timedelta | None = None
    """The arguments of the call into `torch.distributed`, if it is in one."""

    @property
    def users_line(self) -> str:
        return next((each.place for each in self.frames if events.is_users(each.file)), "")

    @property
    def library_line(self) -> str:
        """Where a framework runs the loop, the script's line is the same on every rank, and this tells them apart."""
        for each in self.frames:
            if events.is_users(each.file):
                break
            is_plumbing = each.file.startswith((_TORCH, _OURS)) or _PLUMBING.search(f"{each.file} {each.function}")
            if f"-packages{os.sep}" in each.file and not is_plumbing:
                return each.place
        return ""

    @property
    def phase(self) -> str:
        inside_torch = [each.function for each in self.frames if each.is_in("")]
        return next((phase for function, phase in _PHASES.items() if function in inside_torch), "")

    @property
    def top(self) -> Frame | None:
        """The innermost frame that is not of a wrapper of ours."""
        return next((each for each in self.frames if not each.file.startswith(_OURS)), None)

    @property
    def is_in_a_debugger(self) -> bool:
        return any(re.search(r"\b(bdb\.py|pydevd|debugpy)\b", each.file) for each in self.frames)


class WaitProbe:
    """Call `look` every second or so. A wait is seen from the second look on."""

    def __init__(self) -> None:
        self.wait, self.stack = Wait(), Stack()
        self.seconds = 0.0
        """For how long it has been waiting."""

        self.seconds_in_place = 0.0
        """For how long it has also been at the same line."""

        self.timeout = math.inf
        self._began_ns, self._looked_at = time.time_ns(), (time.monotonic(), time.process_time())
        self._traffic: object = None
        self._recorded: tuple[Wait, float] | None = None
        self._seconds_without_traffic = self._seconds_idle = 0.0
        self._sleeps: list[str] = []

    def note_progress(self) -> None:
        """In place of a look, for a caller who knows that the thread has gone on."""
        self.wait, self.stack, self._traffic, self._recorded = Wait(), Stack(), None, None
        self.seconds = self.seconds_in_place = self._seconds_without_traffic = self._seconds_idle = 0
        self._looked_at = time.monotonic(), time.process_time()

    def look(self, thread: threading.Thread) -> None:
        groups = _all_groups()
        recorders = _recorders(groups)
        # This part of a dump makes no call to the device, which could break another thread's capture of a graph.
        statuses = [pickle.loads(dump(False, False, False)).get("pg_status", {}) for dump in recorders]
        traffic = statuses, {name: _counts_of(group) for name, group in groups.items()}
        if traffic != self._traffic:
            self.note_progress()
            self._traffic = traffic
            return
        self._let_time_pass(stack_of(thread), _sleeps_of(thread))
        groups = _within_the_job(groups)
        if self._recorded is None:
            unfinished = [dump for dump, each in zip(recorders, statuses, strict=True) if _has_unfinished(each)]
            self._recorded = _read_recorders(unfinished, groups, self._began_ns)
        wait, self.timeout = self._recorded
        on_a_device = any(each.backend != "gloo" for each in wait.collectives)
        is_in_a_wait = _is_blocked(self.stack, on_a_device)
        # From torch 2.16, gloo's entry of a call that raised, or that nothing has waited for, stays unfinished.
        if on_a_device or (wait.collectives and is_in_a_wait):
            self.seconds = self._seconds_without_traffic if on_a_device else self.seconds_in_place
            self.timeout = self.stack.timeout.total_seconds() if self.stack.timeout else self.timeout
            is_blocked = is_in_a_wait and (on_a_device or self._waits_for(wait))
        else:
            wait, self.timeout = self._read_stack(groups, is_recorded=any(statuses))
            wait = wait._replace(reached={**self._recorded[0].reached, **wait.reached})
            is_blocked, self.seconds = wait.is_blocked, self.seconds_in_place if wait.collectives else 0
        self.wait = wait._replace(is_blocked=is_blocked and not _others_may_communicate(thread))

    def _waits_for(self, wait: Wait) -> bool:
        """On the host. Beside an open collective, a thread may wait for what gloo does not record, such as a `recv`."""
        stack = self.stack
        if stack.group is not None:
            call = next(each.function for each in stack.frames if _is_a_call(each))
            return call not in POINT_TO_POINT and stack.group in {each.group for each in wait.collectives}
        is_in_a_collective = stack.top is not None and stack.top.is_in(*_WAIT_ONLY_FOR_COLLECTIVES)
        return is_in_a_collective and (stack.phase != "backward" or self._is_idle())

    def _is_idle(self) -> bool:
        """On the CPU, a backward that computes and one that waits are at the same line."""
        return self._seconds_idle >= self.seconds_in_place / 2

    def _let_time_pass(self, stack: Stack, sleeps: list[str]) -> None:
        before, self._looked_at = self._looked_at, (time.monotonic(), time.process_time())
        elapsed, computed = (now - then for now, then in zip(self._looked_at, before, strict=True))
        elapsed = min(elapsed, _LONGEST_GAP_SECONDS)
        self._seconds_without_traffic += elapsed
        # gloo neither counts nor records a wait on a handle, so only waking tells a loop of them from a single one.
        # A wait for a device may poll, but the recorder shows that one.
        is_recorded = any(each.backend not in ("", "gloo") for each in self.wait.collectives)
        has_woken = sleeps != self._sleeps and not is_recorded and _waits_on_a_handle(stack)
        self.seconds_in_place = self.seconds_in_place + elapsed if stack == self.stack and not has_woken else 0
        self._seconds_idle = self._seconds_idle + elapsed if computed < elapsed / 4 else 0
        self.stack, self._sleeps = stack, sleeps

    def _read_stack(self, groups: dict[str, Any], is_recorded: bool) -> tuple[Wait, float]:
        """Only for groups that count their collectives. In others, a loop that waits often looks like one wait."""
        stack, top, world = self.stack, self.stack.top, dist.group.WORLD
        if top is None or world is None or collective_count(world) is None or stack.group not in (None, *groups):
            return Wait(), math.inf
        is_idle, is_on_host = self._is_idle(), backend_names(world) == {"gloo"}
        group, name, is_blocked, count = world, "", False, None
        if stack.group in groups and collective_count(groups[stack.group or ""]) is not None:
            group, is_blocked = groups[stack.group or ""], True
            name = next(each.function for each in stack.frames if _is_a_call(each))
        elif stack.phase == "new_group":
            name = "new_group"
        elif top.is_in("futures", "distributed/rpc"):
            pass  # A future may be of anything.
        elif is_on_host and is_idle and not is_recorded and top.is_in("autograd", "nn/parallel", "distributed/utils"):
            name, is_blocked = "a collective", True
        elif is_on_host and is_idle and _WAITS_ON_A_HANDLE.search(_text_of(top)) and not _uses_rpc():
            name = "wait"  # As for an `isend`.
        elif not is_on_host and not is_recorded and _is_blocked(stack, on_a_device=True):
            # The device may only be slow, unless a rank that has left has made fewer collectives.
            name, is_blocked, count = "wait", True, collective_count(world)
        if not name:
            return Wait(), math.inf
        # Where the group is a guess, so is its time-out, and the longest gives no early warning.
        timeout = timeout_of(group) if stack.group in groups else max(map(timeout_of, _all_groups().values()))
        collective = Collective(group.group_name, compact(dist.get_process_group_ranks(group)), name, "", count)
        reached: dict[str, int] = {} if count is None else {group.group_name: count}
        return Wait((collective,), reached, is_blocked), (stack.timeout or timeout).total_seconds()


def _all_groups() -> dict[str, Any]:
    return {name: group for group, name in dist.distributed_c10d._world.pg_names.copy().items()}


def _within_the_job(groups: dict[str, Any]) -> dict[str, Any]:
    """A group on a store of its own, as RLHF trainers make with an inference engine, numbers its ranks otherwise."""
    jobs_store = stores_of(dist.group.WORLD)[1]
    return {name: group for name, group in groups.items() if stores_of(group)[1] is jobs_store}


def _uses_rpc() -> bool:
    """Its futures wait with no frame of their own."""
    return bool(getattr(sys.modules.get("torch.distributed.rpc"), "_is_current_rpc_agent_set", bool)())


def _counts_of(group: Any) -> list[int | None]:
    """A group with two back ends gives the count of the device's."""
    has_two = len(names := backend_names(group)) > 1 and "gloo" in names and torch.device("cpu") in group._device_types
    return [collective_count(group), collective_count(group._get_backend(torch.device("cpu"))) if has_two else None]


def _recorders(groups: dict[str, Any]) -> list[Callable[[bool, bool, bool], bytes]]:
    """Each takes `includeCollectives`, `includeStackTraces` and `onlyActive`."""
    bindings: Any = torch._C._distributed_c10d
    backends = sorted(set().union(*map(backend_names, groups.values())))
    found: list[Any] = [bindings._dump_fr_trace] if hasattr(bindings, "_dump_fr_trace") else []
    if found and "backend:" in (found[0].__doc__ or ""):  # Each back end then has one of its own.
        found = [partial(found[0], backend=name) for name in backends]
    elif "gloo" not in backends:  # Its entries would pass for a sign that the device's collectives are recorded.
        found = []
    uses_nccl = any(name.startswith("nccl") for name in backends) and hasattr(bindings, "_dump_nccl_trace")
    return [*found, bindings._dump_nccl_trace] if uses_nccl else found


def _has_unfinished(statuses: dict[str, dict[str, int]]) -> bool:
    return any(each["last_enqueued_collective"] != each["last_completed_collective"] for each in statuses.values())


def _read_recorders(dumps: list[Any], groups: dict[str, Any], began_ns: int) -> tuple[Wait, float]:
    entries = (entry for dump in dumps for entry in pickle.loads(dump(True, False, False)).get("entries", ()))
    # A group that was destroyed leaves its entries, and its name is used again.
    current = (each for each in entries if each["time_created_ns"] >= began_ns and each["process_group"][0] in groups)
    wait, timeout = wait_in(current, lambda name: dist.get_process_group_ranks(groups[name]))
    # On gloo, an entry may show the time-out that the group had before `set_timeout`.
    on_gloo = (timeout_of(groups[each.group]).total_seconds() for each in wait.collectives if each.backend == "gloo")
    return wait, max(timeout, min(on_gloo, default=0))


def wait_in(entries: Iterator[dict[str, Any]], members_of: Callable[[str], list[int]]) -> tuple[Wait, float]:
    """From the Flight Recorder's entries, oldest first. With it comes the shortest time-out, in seconds."""
    oldest: dict[str, dict[str, Any]] = {}
    reached: dict[str, int] = {}
    for entry in entries:
        backend = entry["profiling_name"].partition(":")[0]
        key = f"{backend}:{entry['process_group'][0]}"
        if backend == "gloo" and entry["is_p2p"]:  # Only some releases record it, and it may be over long ago.
            continue
        if not entry["is_p2p"]:
            reached[key] = entry["collective_seq_id"]
        if not entry["retired"] and entry["state"] != "completed":
            oldest.setdefault(key, entry)
            if oldest[key]["is_p2p"] and entry["profiling_name"].endswith(":coalesced"):
                oldest[key] = oldest[key] | {"profiling_name": entry["profiling_name"]}  # It may both send and receive.
        else:  # NCCL never retires the parts of a coalesced call, but only the entry that ends it.
            oldest.pop(key, None)
    on_a_device = [key for key in oldest if not key.startswith("gloo:")]
    for key in on_a_device[1:]:  # The host has enqueued them, but their stream may be waiting for the first.
        reached[key] = oldest[key]["collective_seq_id"] - (not oldest[key]["is_p2p"])

    def collective(entry: dict[str, Any]) -> Collective:
        group, (backend, _, name) = entry["process_group"][0], entry["profiling_name"].partition(":")
        name = name.partition(" ")[0]  # NCCL adds the peers, as in "send 0->1".
        size = sum(map(math.prod, entry["input_sizes"])) if name in ("all_reduce", "broadcast") else 0
        number = None if entry["is_p2p"] or name in POINT_TO_POINT else entry["collective_seq_id"]
        return Collective(group, compact(members_of(group)), name, backend, number, size)

    timeouts = (each["timeout_ms"] / 1000 for each in oldest.values() if each["timeout_ms"] > 0)
    return Wait(tuple(map(collective, oldest.values())), reached), min(timeouts, default=math.inf)


def _is_blocked(stack: Stack, on_a_device: bool) -> bool:
    if (top := stack.top) is None or any(each.is_in("_dynamo/convert_frame") for each in stack.frames):
        return False
    if ".wait(" in _text_of(top) or top.is_in("autograd", "nn/parallel", "_ops.py"):
        return True
    if top.is_in("distributed"):
        return not top.is_in("distributed/checkpoint", "distributed/rpc")
    # A launch waits too, once the device's queue is full.
    is_launching = top.is_in("nn", "optim", "cuda", "_tensor.py")
    return on_a_device and (is_launching or _NEEDS_THE_DEVICE.search(_text_of(top)) is not None)


def _waits_on_a_handle(stack: Stack) -> bool:
    return stack.group is None and bool(stack.top and _WAITS_ON_A_HANDLE.search(_text_of(stack.top)))


def _sleeps_of(thread: threading.Thread) -> list[str]:
    """Linux counts how often a thread has gone to sleep."""
    with contextlib.suppress(OSError), open(f"/proc/self/task/{thread.native_id}/status", errors="replace") as status:
        return [line for line in status if line.startswith("voluntary_ctxt_switches")]
    return []


def _text_of(frame: Frame) -> str:
    return linecache.getline(frame.file, frame.line)


def _others_may_communicate(thread: threading.Thread) -> bool:
    """A thread of the script, or one that saves a checkpoint, may yet make the call that its peers wait for."""
    others = (each for each in threading.enumerate() if each not in (thread, threading.current_thread()))
    # A device's backward thread is the training thread's stand-in, and Python knows it only as a dummy.
    frames = (frame for each in others if not each.name.startswith("Dummy") for frame in stack_of(each).frames)
    return any(events.is_users(each.file) or each.is_in("distributed/checkpoint") for each in frames)


def _is_a_call(frame: Frame) -> bool:
    return frame.file == _C10D and _CALLS.fullmatch(frame.function) is not None


def stack_of(thread: threading.Thread) -> Stack:
    """It keeps no frame, which would keep that frame's tensors alive."""
    with _without_collection():
        frame = sys._current_frames().get(thread.ident or 0)
    arguments: dict[str, Any] = {}
    frames, is_in_torch = [], True
    while frame is not None:
        frames.append(each := Frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        is_in_torch &= each.file.startswith((_TORCH, _OURS))
        if is_in_torch and not arguments and (_is_a_call(each) or each.function == "_new_process_group_helper"):
            arguments = {"timeout": frame.f_locals.get("timeout")}
            if _is_a_call(each):
                arguments["group"] = getattr(frame.f_locals.get("group") or dist.group.WORLD, "group_name", None)
        frame = frame.f_back
    return Stack(tuple(frames), **arguments)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Python 3.11 may collect garbage inside `sys._current_frames`, and deadlock (cpython#106883)."""
    is_needed = sys.version_info[:2] == (3, 11) and gc.isenabled()
    if is_needed:
        gc.disable()
    try:
        yield
    finally:
        if is_needed:
            gc.enable()
