"""Gives every test the marker of its subject, so that `-m ddp` runs one subject."""

import collections
import zlib
from fnmatch import fnmatch
from typing import NamedTuple

import pytest


class Subject(NamedTuple):
    description: str
    files: str = ""
    """Patterns for the name of the file that defines the test, without `test_` and `.py`."""
    faults: str = ""
    """Patterns for a fix's id without its library. They decide for the tests that run for each fix, such as repros."""


SUBJECTS = {
    "engine": Subject(
        "installing fixes, and what all fixes share",
        "contract design engine messages patch_all public_surface ranks run_ranks runtime users_objects",
    ),
    "cli": Subject("the commands", "cli check_config explain report terminal verify", "config-keys"),
    "check": Subject("`safe-modules check`", "check_command check_isolation check_programs check_tensors"),
    "docs": Subject("the docs, the examples and the package", "docs examples fsdp_example packaging"),
    "staging": Subject("the tools that keep patches/", "staging"),
    "ddp": Subject("DDP and gloo", "ddp_* compiled_collectives", "ddp-* gloo-*"),
    "sharded": Subject(
        "training under FSDP",
        "sharded_*",
        "fsdp2-branches fsdp2-mixed-dtypes fsdp-clip-* fsdp-scaler optimizer-before-sharding",
    ),
    "tp": Subject("tensor parallelism", "tp_* plan_heads", "tp-* parallelize-* rowwise-* *-mixed-*"),
    "nvme": Subject("NVMe offload", "zero_nvme", "nvme-*"),
    "zero": Subject("ZeRO", "zero_*", "zero-* unfrozen-parameter deepspeed-clip empty-group-schedule"),
    "saves": Subject("crash-safe saves", "saving saving_* torch_save", "*torn-* save-numbering sigterm-save"),
    "fsdp": Subject("resuming under FSDP", "fsdp_optimizer_resume shard_boxes", "fsdp*"),
    "resume": Subject(
        "resuming optimizers and weights",
        "resume_bitsandbytes resume_optimizer resume_weights",
        "*optimizer* renamed-weights",
    ),
    "data": Subject(
        "loaders, and their order after a resume",
        "epochs loaders resume_data resume_anywhere resume_loops resume_trainer shared_seeds streams",
        "data-order gather-dict iterable-position length-* predict-order sampler-* seedable-* stream-* shuffle-buffer "
        "dataset-epoch resumed-draws changed-global-batch",
    ),
    "loss": Subject(
        "losses, their gradients, and schedules",
        "loss_* schedules token_mean trainer_loss",
        "*loss* short-accumulation checkpointed-switch disable-adapter early-stopping plateau-steps",
    ),
    "cast": Subject("autocast, and the output cast", "autocast output_cast", "*cast*"),
    "no_harm": Subject("healthy runs beside stock", "no_harm"),
    "nodes": Subject("two nodes through a restart", "two_nodes"),
    "device": Subject("the simulated device itself", "device"),
}

# These use torch and none of the other libraries, so their result is the same on all stacks that share a torch.
TORCH_ONLY_FILES = """
    check_command check_isolation check_tensors
    compiled_collectives ddp_circumstances ddp_no_harm ddp_patterns ddp_recovery ddp_warnings explain packaging
    plan_heads ranks report run_ranks runtime shard_boxes sharded_fsdp2 terminal torch_save
"""
# These try one scenario on many models or settings, and take the longest.
SWEEP_FILES = """
    check_programs fsdp_optimizer_resume no_harm resume_anywhere resume_data resume_optimizer resume_trainer
    resume_weights saving tp_drop_ins tp_models trainer_loss zero_gradients zero_linear zero_loops zero_saves
"""


def register(config):
    for name, subject in SUBJECTS.items():
        config.addinivalue_line("markers", f"{name}: {subject.description}")
    config.addinivalue_line("markers", "torch_only: not a subject, but a test that uses no library other than torch")
    config.addinivalue_line("markers", "on_diffs: not a subject, but a test that runs only with --diffs")
    config.addinivalue_line("markers", "sweep: not a subject, but one scenario on many models or settings")


def mark(item):
    """The first subject that fits. A test that carries a subject's marker already keeps that one."""
    file = item.function.__module__.rpartition(".")[2].removeprefix("test_")
    library, _, fault = _fix_id(item).partition(".") if file in ("repros", "patches", "bug_reports") else ("", "", "")
    if file in ("patches", "bug_reports") and not fault:  # On a stack that none of them was written for.
        item.add_marker("staging")
    if _fits(file, TORCH_ONLY_FILES) or library == "torch":
        item.add_marker("torch_only")
    if _fits(file, SWEEP_FILES):
        item.add_marker("sweep")
    if any(marker.name in SUBJECTS for marker in item.iter_markers()):
        return
    for name, subject in SUBJECTS.items():
        if _fits(fault, subject.faults) or _fits(file, subject.files):
            item.add_marker(name)
            return
    raise pytest.UsageError(f"{item.nodeid} has no subject: add its file or its fix to tests/subjects.py")


def other_thirds(items, third):
    """Of each sweep's settings, those that `--third` leaves to the other runs. A test with one setting is in all."""
    sweeps = collections.defaultdict(list)
    for item in (item for item in items if item.get_closest_marker("sweep")):
        sweeps[item.function].append(item)
    # In the order of collection, every third one would be one value of the innermost parameter.
    shuffled = (sorted(sweep, key=lambda item: zlib.crc32(item.name.encode())) for sweep in sweeps.values())
    return {item for sweep in shuffled if len(sweep) > 1 for item in set(sweep) - set(sweep[third - 1 :: 3])}


def _fix_id(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    fix = parameters.get("fix", parameters.get("fix_id"))
    return fix if isinstance(fix, str) else getattr(fix, "id", "")


def _fits(name, patterns):
    return any(fnmatch(name, pattern) for pattern in patterns.split())
