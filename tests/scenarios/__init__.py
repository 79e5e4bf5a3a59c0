"""Tests in which the device matters. `tests/cpu` and `tests/gpu` both collect them, each with its own `device`."""

import contextlib

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import safe_modules
from safe_modules._runtime import events
from safe_modules.fixes import CATALOGUE
from safe_modules.fixes._repro import CannotRun
from safe_modules.fixes._repro.ranks import START_METHODS, on_ranks
from safe_modules.fixes.ddp.gloo import SCATTER_OP
from scenarios.launcher import Launcher

GLOO_ALWAYS_SUMS = SCATTER_OP.is_needed()
"""Then FSDP2 is wrong on CPU ranks even in a healthy job, so `stock` has that one fix, and `fired` does not tell."""


def stock(function, world_size, device, *args):
    return on_ranks(_call_unpatched, world_size, device, function, *args)


def _call_unpatched(device, function, *args):
    if device == "cpu" and GLOO_ALWAYS_SUMS:
        safe_modules.patch_all(only=SCATTER_OP.id)
    return function(device, *args)


def patched(function, world_size, device, *args):
    job = _call_patched, world_size, device, function, *args
    uses_launcher = Launcher.current and device not in START_METHODS
    return Launcher.current.call(on_ranks, *job) if uses_launcher else on_ranks(*job)


def _call_patched(device, function, *args):
    """A fix that does not fit the installed releases fails a test of its own, and not every scenario."""
    off = _incompatible(safe_modules.patch_all())
    result = function(device, *args)
    assert _incompatible(safe_modules.status()) <= off, "a fix has stood down"
    for fix in CATALOGUE:
        assert events.kinds_made(fix.id) <= set(fix.kinds), fix.id
    return result


def _incompatible(status):
    return {entry for entry in status if entry.state == "incompatible"}


def require_hybrid_fsdp2(device):
    if device == "cpu" and torch.__version__.startswith("2.7."):
        pytest.skip("this torch's gloo has no AVG, without which FSDP2 cannot all-reduce between replicas")


def nvme_is_possible(device):
    """Builds the op. A missing compiler or library is an error, so that the tests cannot pass by being skipped."""
    from safe_modules.fixes.nvme.repro.deepspeed import load_async_io

    try:
        load_async_io(device)
    except CannotRun as reason:
        if "needs a GPU" not in str(reason):
            raise
        return False
    return True


def require_nvme(device):
    if not nvme_is_possible(device):
        pytest.skip("this DeepSpeed needs a GPU for NVMe offload")


def fired():
    return {entry.id: entry.fired for entry in safe_modules.status() if entry.fired and entry.id != SCATTER_OP.id}


@contextlib.contextmanager
def recorded_collectives():
    """Once the block ends, the list holds the names of its collectives, including those that C++ made."""
    names = []
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        yield names
    events = profiler.profiler.kineto_results.events()  # `profiler.events()` would first build a tree of them all.
    names += [event.name() for event in sorted(events, key=lambda e: e.start_ns()) if event.name().startswith("c10d::")]
