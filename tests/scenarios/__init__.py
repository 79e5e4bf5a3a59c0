"""Tests in which the device matters. `tests/cpu` and `tests/gpu` both collect them, each with its own `device`."""

import contextlib
import importlib.metadata

import pytest
from torch.profiler import ProfilerActivity, profile

import safe_modules
from safe_modules._runtime import events
from safe_modules.fixes import CATALOGUE, TESTED_RELEASES
from safe_modules.fixes._repro import CannotRun
from safe_modules.fixes._repro.ranks import on_ranks
from scenarios.launcher import Launcher


def stock(function, world_size, device, *args):
    return on_ranks(function, world_size, device, *args)


def patched(function, world_size, device, *args):
    job = _call_patched, world_size, device, function, *args
    return Launcher.current.call(on_ranks, *job) if Launcher.current and device != "cuda" else on_ranks(*job)


def _call_patched(device, function, *args):
    safe_modules.patch_all(strict=True)
    result = function(device, *args)
    assert not [entry for entry in safe_modules.status() if entry.state == "incompatible"], "a fix has stood down"
    for fix in CATALOGUE:
        assert events.kinds_made(fix.id) <= set(fix.kinds), fix.id
    return result


def is_a_pinned_stack():
    """False under `make test-latest`, once any library has moved on."""
    return all(importlib.metadata.version(name).partition("+")[0] in pins for name, pins in TESTED_RELEASES.items())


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
    return {entry.id: entry.fired for entry in safe_modules.status() if entry.fired}


@contextlib.contextmanager
def recorded_collectives():
    """Once the block ends, the list holds the names of its collectives, including those that C++ made."""
    names = []
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        yield names
    events = profiler.profiler.kineto_results.events()  # `profiler.events()` would first build a tree of them all.
    names += [event.name() for event in sorted(events, key=lambda e: e.start_ns()) if event.name().startswith("c10d::")]
