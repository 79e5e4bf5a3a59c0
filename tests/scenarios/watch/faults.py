"""Planted faults that no fix knows, and what must be said of each. `benchmarks/watch_faults.py` runs them too."""

import functools
import inspect
import logging
import math
import re
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from safe_modules.fixes.watch import _stalls
from scenarios import require_hybrid_fsdp2
from scenarios.watch.jobs import TICK, Job, Model, all_that_is_said, finding_of, wait_for_findings

STALLED, ORDER = "torch.stalled-ranks", "torch.unit-order"
PARTED, NOT_FINITE = "torch.parted-replicas", "torch.non-finite-weights"


class Fault(NamedTuple):
    name: str
    program: Callable
    size: int
    watcher: str
    patterns: tuple[str, ...]
    """All must be in the message. `@words` stands for the program's last line that has those words."""

    fields: dict = {}  # noqa: RUF012

    def is_named_in(self, text):
        return all(re.search(self._expanded(each), text) for each in self.patterns)

    def _expanded(self, pattern):
        lines, first = inspect.getsourcelines(getattr(self.program, "func", self.program))

        def place(match):
            return rf"faults\.py:{first + max(n for n, line in enumerate(lines) if match[1] in line)}\b"

        return re.sub(r"@([\w.(]+)", place, pattern)


FAULTS = []


def planted(name, watcher, *patterns, size=2, under=(None,), **fields):
    def add(program):
        for strategy in under:
            label = f"{name}, under {strategy}" if strategy else name
            job = functools.partial(program, strategy=strategy) if strategy else program
            FAULTS.append(Fault(label, job, 4 if "hsdp" in label else size, watcher, patterns, fields))
        return program

    return add


@planted("an all-reduce on rank 0 alone", STALLED, r"rank 0 +@dist.all_reduce", r"ranks 1-2 .*in step 4", size=3)
def _collective_on_one_rank(device):
    job, for_logs = Job(device), dist.new_group()
    dist.barrier(for_logs)
    job.steps(1, 3)
    if job.rank == 0:
        dist.all_reduce(total := torch.ones(1, device=device), group=for_logs)
        total.item()
    job.step(4)


@planted("a barrier against a broadcast", STALLED, r"rank 0 +@dist.barrier", r"rank 1 +@dist.broadcast")
def _different_collectives(device):
    Job(device).steps(1, 2)
    dist.barrier() if dist.get_rank() == 0 else None
    dist.broadcast(value := torch.ones(1, device=device), 0), value.item()


@planted("two ranks that each receive first", STALLED, r"ranks 0-1 +@dist.recv +recv", "cannot end")
def _both_receive(device):
    dist.recv(torch.ones(1), 1 - dist.get_rank(), dist.new_group(backend="gloo"))


@planted("a group that one rank does not make", STALLED, r"rank 0 +@new_group +new_group", "wait for rank 1")
def _group_on_one_rank(device):
    if dist.get_rank() == 0:
        dist.new_group(backend="gloo")


@planted("a rank that never gets its batch", STALLED, r"rank 2 +@.wait( +in no", "wait for rank 2", size=3, ranks=[2])
def _stuck_in_the_data(device):
    job = Job(device)
    job.steps(1, 3)
    if job.rank == 2:
        threading.Event().wait()
    job.step(4)


@planted("loaders of unequal length", STALLED, "rank 0 ran out of batches after 3", under=("ddp", "fsdp2"))
def _uneven_data(device, strategy):
    job, for_logs = Job(device, strategy), dist.new_group(backend="gloo")
    for step in DataLoader(range(3 + 2 * job.rank), batch_size=None):
        job.step(step)
    dist.barrier(for_logs)


@planted("a rank that ends its group early", STALLED, r"rank 1 +@destroy +has destroyed", "cannot end", ranks=[1])
def _a_rank_leaves(device):
    job = Job(device)
    job.steps(1, 2)
    threading.Event().wait(1)  # The watchers connect in the job's first moments.
    if job.rank == 1:
        dist.destroy_process_group()
        threading.Event().wait()
    job.step(3)


@planted(
    "a module that one rank skips",
    f"{STALLED} {ORDER}",
    "step 3, rank 0 ran image where rank 1 ran audio",
    under=("zero3",),
)
def _skipped_module(device, strategy):
    job = Job(device, strategy)
    job.steps(1, 2)
    job.step(3, ("audio",) if job.rank else ("image", "audio"))
    job.steps(4, 8)


@planted(
    "modules in opposite orders",
    ORDER,
    "step 6, rank 0 ran image where rank 1 ran audio",
    under=("fsdp1", "fsdp2"),
    step=6,
)
def _opposite_orders(device, strategy):
    job = Job(device, strategy)
    job.steps(1, 5)
    job.step(6, ("audio", "image") if job.rank else ("image", "audio"))
    job.steps(7, 9)


def _prefetched_modules_that_differ(device, towers):
    job = Job(device, "zero3")
    job.steps(1, 4)
    job.step(5, towers[job.rank])
    job.steps(6, 12)


def _a_wide_tower_that_one_rank_skips(device, trained):
    """The other rank finds all its modules prefetched, and this one waits for a gather that it makes alone."""
    _stalls._SHARE_IF_LATE = 1  # So the modules must prove the fault, and not merely explain a wait.
    net = Model()
    net.audio = nn.Sequential(nn.Linear(8, 12), nn.Linear(12, 8))
    net.image = nn.LayerNorm(8)
    for name, each in net.named_parameters():
        each.requires_grad_(name.startswith(trained))
    job = Job(
        device,
        "zero3",
        net,
        zero_optimization={"stage": 3, "stage3_param_persistence_threshold": 16, "reduce_bucket_size": 10_000},
    )
    job.steps(1, 4)
    job.step(5, ("image",) if job.rank else ("image", "audio"))


def _flip(values):
    values.view(-1)[0:1].view(torch.int32).bitwise_xor_(1)


@planted(
    "one flipped bit",
    PARTED,
    "rank 1 has other",
    size=3,
    under=("ddp",),
    ranks=[1],
    parameters=["head.bias"],
    last_equal_step=4,
)
@planted("one flipped bit", PARTED, r"head\.bias, of", "before step 8", under=("hsdp1", "hsdp2", "tp"))
def _flipped_bit(device, strategy):
    job = Job(device, strategy, lr=1e-20)  # So that no rounding hides it.
    job.steps(1, 5)
    if job.rank == 1:
        _flip(job.values_of("head.bias"))
    job.steps(6, 10)


@planted(
    "a weight that one rank clamps", PARTED, r"audio\.weight, of 8", "before step 4", under=("zero0", "zero1", "zero2")
)
def _clamped_on_one_rank(device, strategy):
    job = Job(device, strategy)
    for step in range(1, 7):
        if job.rank == 1 and step > 2:
            job.values_of("audio.weight").clamp_(-0.1, 0.1)
        job.step(step)


@planted("a seed for each rank", PARTED, "from the start", "own initial weights", under=("hsdp1", "hsdp2"))
def _other_initial_weights(device, strategy):
    Job(device, strategy, Model(seed=dist.get_rank())).steps(1, 3)


@planted("a load on rank 0 alone", PARTED, "from the start", "by a load", under=("ddp", "zero2"), step=1)
def _loaded_on_one_rank(device, strategy):
    job = Job(device, strategy)
    if job.rank == 0:
        job.net.load_state_dict(Model(seed=1).state_dict())
    job.steps(1, 3)


@planted("a schedule that rank 0 alone steps", PARTED, "different learning rates", last_equal_step=1)
def _other_rates(device):
    Job(device, lr=0.01 / (1 + dist.get_rank())).steps(1, 4)


@planted("weight decay on one rank", PARTED, "optimizers differ in weight_decay")
def _other_settings(device):
    Job(device, make_optimizer=functools.partial(torch.optim.AdamW, weight_decay=0.1 * dist.get_rank())).steps(1, 4)


@planted("a clip that one rank makes alone", PARTED, "clips, scales or adds", last_equal_step=2)
def _clipped_alone(device):
    job = Job(device)
    Job(device, "plain").step(0)
    job.update()  # On no gradients, as a generator's optimizer may while its critic warms up.
    for step in range(1, 5):
        job.model(job.batch(step)).backward()
        torch.nn.utils.clip_grad_norm_(job.model.parameters(), 0.1 if job.rank else 100)
        job.update()


@planted("a step that one rank skips", PARTED, "skipped a step")
def _skipped_step(device):
    job = Job(device)
    for step in range(1, 11):
        job.model(job.batch(step)).backward()
        job.optimizer.zero_grad() if (step, job.rank) == (5, 1) else job.update()


@planted("a flipped bit, with steps by hand", PARTED, r"stem\.weight, of")
def _flipped_bit_without_an_optimizer(device):
    job = Job(device)
    for step in range(1, 36):
        job.model(job.batch(step)).backward()
        job.model.zero_grad()
        if (step, job.rank) == (20, 1):
            _flip(job.values_of("stem.weight"))


@planted("a weight that each rank draws again, in a job that clamps it", PARTED, r"head\.weight, of", "before step 8")
def _drawn_again(device):
    job = Job(device)
    for step in range(1, 10):
        job.values_of("head.weight").clamp_(-0.3, 0.3).mul_(0.999)
        if step == 6:
            job.values_of("head.weight")[0] = job.batch(step)[0] / 10
        job.step(step)


@planted(
    "a NaN in one batch",
    NOT_FINITE,
    "step 7 on rank 1",
    under=("ddp", "fsdp1", "fsdp2", "zero0"),
    ranks=[1],
    what="loss",
)
def _bad_batch(device, strategy):
    job = Job(device, strategy)
    for step in range(1, 41):
        job.step(step, x=job.batch(step) * (math.nan if (step, job.rank) == (7, 1) else 1))


@planted("a NaN gradient of a finite loss", NOT_FINITE, "step 7 on rank 2", size=3, ranks=[2], what="gradient")
def _bad_gradient(device):
    job = Job(device)
    for step in range(1, 41):
        loss = job.model(job.batch(step))
        (loss * ((step, job.rank) != (7, 2))).sqrt().backward()
        job.update()


@planted("a NaN after batches that were dropped", NOT_FINITE, r"step 10 \(backward pass 12\) on rank 0", ranks=[0])
def _bad_batch_after_dropped_ones(device):
    job = Job(device)
    for step in range(1, 41):
        job.model(job.batch(step) * (math.nan if (step, job.rank) in [(3, 1), (6, 1), (12, 0)] else 1)).backward()
        job.optimizer.zero_grad() if step in (3, 6) else job.update()


@planted("an update that divides by zero", NOT_FINITE, "step 2 on every rank at once", "update of step 1")
def _bad_update(device):
    job = Job(device, make_optimizer=functools.partial(torch.optim.Adam, eps=0))
    for step in range(1, 41):
        job.step(step, x=job.batch(step) * 0)


def _bad_batch_after_many_trials(device):
    for _ in range(20):
        Job(device, "plain").step(0)
    job = Job(device)
    for step in range(1, 61):
        job.step(step, x=job.batch(step) * (math.nan if (step, job.rank) == (25, 1) else 1))


def _clamped_between_micro_batches(device):
    job = Job(device)
    for step in range(1, 6):
        with job.model.no_sync():
            job.model(job.batch(step)).backward()
        if job.rank == 1 and step == 4:
            job.values_of("audio.weight").clamp_(-0.1, 0.1)
        job.step(step)


def _clamped_beside_noise(device):
    job = Job(device)
    for step in range(1, 10):
        if job.rank == 1 and step == 4:
            job.values_of("audio.weight").clamp_(-0.1, 0.1)
        job.values_of("head.bias").add_(noise := job.batch(step)[0] / 100)
        job.step(step)
        job.values_of("head.bias").sub_(noise)


def _a_layer_that_one_ranks_optimizer_lacks(device):
    job = Job(device)
    job.optimizer = torch.optim.SGD(list(job.net.parameters())[: 8 - 2 * job.rank], 0.01)
    job.steps(1, 5)


def _persistent_modules_in_opposite_orders(device):
    job = Job(device, "zero3", zero_optimization={"stage": 3, "reduce_bucket_size": 10_000})
    job.steps(1, 2)
    for step in range(3, 9):
        job.step(step, ("audio", "image") if job.rank else ("image", "audio"))


def _a_handle_whose_send_never_comes(device):
    group = dist.new_group(backend="gloo")
    threading.Event().wait() if dist.get_rank() else dist.irecv(torch.ones(1), 1, group).wait()


def _every_step_is_skipped_after_a_bad_one(device):
    job = Job(device)
    for step in range(1, 20):
        for _ in range(20):
            (loss := job.model(job.batch(step) * (math.nan if (step, job.rank) == (3, 1) else 1))).backward()
        job.update() if step == 3 or loss.isfinite() else job.optimizer.zero_grad()


def _two_trials_that_diverge(device, folder, bad_batches):
    for trial, bad_batch in enumerate(bad_batches, 1):
        job = Job(device)
        for step in range(1, 41):
            job.step(step, x=job.batch(step) * (math.nan if (step, job.rank) == bad_batch else 1))
        wait_for_findings(folder, trial)


class _SlowPager(logging.Handler):
    def emit(self, record):
        time.sleep(4)


def _bad_gradient_with_a_late_rank(device):
    """Rank 0 answers rank 1's question before it has judged its own weights, and asks while rank 1 cannot answer."""
    job = Job(device)
    if job.rank == 1:
        logging.getLogger("safe_modules").handlers.insert(0, _SlowPager())
    for step in range(1, 25):
        loss = job.model(job.batch(step))
        (loss * ((step, job.rank) != (7, 1))).sqrt().backward()
        time.sleep(6 * TICK * (job.rank == 0 and step > 12))
        job.update()


class TestFaults:
    def test_weights_that_stay_bad_under_long_accumulation(self, device, tmp_path):
        finding = finding_of(_every_step_is_skipped_after_a_bad_one, 2, device, tmp_path)
        assert (finding["step"], finding["ranks"]) == (3, [1])

    def test_a_weight_that_rests_on_one_rank_and_is_trained_on_another(self, device, tmp_path):
        finding = finding_of(_a_layer_that_one_ranks_optimizer_lacks, 2, device, tmp_path)
        assert finding["parameters"] == ["head.weight", "head.bias"]

    def test_persistent_modules_explain_a_hang(self, device, tmp_path):
        text = finding_of(_persistent_modules_in_opposite_orders, 2, device, tmp_path)["text"]
        assert "step 3, rank 0 ran image where rank 1 ran audio" in text

    @pytest.mark.parametrize(
        ("towers", "ran"),
        [
            ((("image", "audio"), ("image",)), "rank 0 ran audio where rank 1 ran head"),
            ((("image",), ("audio",)), "rank 0 ran image where rank 1 ran audio"),
        ],
    )
    def test_prefetched_modules_count(self, device, tmp_path, towers, ran):
        assert f"step 5, {ran}" in finding_of(_prefetched_modules_that_differ, 2, device, tmp_path, towers)["text"]

    @pytest.mark.parametrize("trained", ["", "image"])
    def test_a_gather_against_a_backward(self, device, tmp_path, trained):
        text = finding_of(_a_wide_tower_that_one_rank_skips, 2, device, tmp_path, trained)["text"]
        assert "step 5, rank 0 ran audio.0 where rank 1 ran head" in text

    def test_a_single_wait_on_a_handle(self, device, tmp_path):
        assert finding_of(_a_handle_whose_send_never_comes, 2, device, tmp_path)["id"] == STALLED

    @pytest.mark.parametrize(("program", "step"), [(_clamped_between_micro_batches, 4), (_clamped_beside_noise, 8)])
    def test_a_write_that_is_no_trial(self, device, tmp_path, program, step):
        finding = finding_of(program, 2, device, tmp_path)
        assert "audio.weight" in finding["parameters"] and finding["step"] == step

    def test_a_late_rank_does_not_tell_of_the_same_nan_again(self, device, tmp_path):
        assert "in step 7 on rank 1," in finding_of(_bad_gradient_with_a_late_rank, 2, device, tmp_path)["text"]

    @pytest.mark.parametrize("second", [(7, 1), (8, 0), (2, 0)])
    def test_each_trial_of_a_sweep_is_told_of_its_nan(self, device, tmp_path, second):
        said = all_that_is_said(_two_trials_that_diverge, 2, device, tmp_path, tmp_path, [(7, 1), second])
        assert [(each["step"], *each["ranks"]) for each in said if "id" in each] == [(7, 1), second]

    def test_the_last_run_of_a_sweep_is_watched(self, device, tmp_path):
        assert "in step 25 on rank 1," in finding_of(_bad_batch_after_many_trials, 2, device, tmp_path)["text"]

    @pytest.mark.parametrize(
        "fault",
        [pytest.param(each, marks=[pytest.mark.quick] * each.name.endswith("ddp"), id=each.name) for each in FAULTS],
    )
    def test_one_message_names_it(self, device, tmp_path, fault):
        if "hsdp2" in fault.name:
            require_hybrid_fsdp2(device)
        finding = finding_of(fault.program, fault.size, device, tmp_path)
        assert finding["id"] in fault.watcher.split() and fault.is_named_in(finding["text"]), finding["text"]
        assert {name: finding[name] for name in fault.fields} == fault.fields
