"""Which ranks print a line, and the warning for ranks that have different fixes on."""

import os
import threading
import time

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator

import safe_modules
from safe_modules._runtime import events, job
from safe_modules._runtime.ranks import Ranks
from safe_modules.fixes._repro import Warnings
from safe_modules.fixes._repro.branching import Towers
from safe_modules.fixes.zero.repro.towers import TowersJob, initialize
from safe_modules.testing import run_ranks


def _said(few):
    job.FEW_RANKS, warnings, fix = few, Warnings(), events.Reporter("toy.lines")
    fix.repaired("as everywhere")
    fix.warn("as everywhere too")
    if dist.get_rank() == 3:
        fix.warn("only here")
    dist.barrier()
    return warnings.text


def test_a_line_that_all_ranks_have_is_printed_by_few_and_a_lone_one_is_not_lost():
    said = run_ranks(_said, 5, 2)
    assert "rank 0, test_messages.py:" in said[0] and "rank 3, " in said[3] and "only here" in said[3]
    assert [sum(line in text for text in said) for line in ("as everywhere.", "as everywhere too")] == [2, 2]


@pytest.mark.parametrize("variables", [("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_NTASKS")])
def test_before_the_ranks_have_met_routine_lines_are_left_to_the_first(monkeypatch, caplog, variables):
    monkeypatch.setenv(variables[1], "4096")
    for rank in range(0, 4096, 4):
        monkeypatch.setenv(variables[0], str(rank))
        events.Reporter(f"toy.{variables[0]}-{rank}").repaired("routine")
    events.Reporter().warn(f"unusual, under {variables[0]}")
    assert [message.split("rank ")[1].split(",")[0] for message in caplog.messages] == ["0", "4", "4092"]


def _in_a_worker(_):
    return job.has_own_group(), job.place().rank


def _worker_and_rank():
    (seen,) = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=_in_a_worker)
    return tuple(seen), job.has_own_group()


def test_a_loaders_worker_has_the_rank_but_leaves_the_store_alone():
    assert run_ranks(_worker_and_rank, 2)[1] == ((False, 1), True)


def _set_up(off_in_rank_1, how):
    warnings, model = Warnings(), torch.nn.Linear(2, 2)
    safe_modules.patch_all(exclude=off_in_rank_1 if dist.get_rank() == 1 else None)
    if how == "ddp":
        torch.nn.parallel.DistributedDataParallel(model)
    elif how == "accelerate":
        Accelerator(cpu=True).prepare(torch.utils.data.DataLoader([0]))
    elif how == "deepspeed":
        initialize(Towers(), TowersJob({"stage": 0}, []))
    elif dist.get_rank() == 0:
        Accelerator(cpu=True).prepare(torch.utils.data.DataLoader([0]))
    dist.barrier()
    return warnings.text


@pytest.mark.parametrize("how", ["ddp", "accelerate", "deepspeed"])
def test_a_fix_that_changes_results_in_only_some_ranks_is_named(how):
    said = "".join(run_ranks(_set_up, 3, "accelerate.data-order", how))
    assert "accelerate.data-order is on in rank" in said and "and off in rank 1." in said


def test_a_rank_with_no_fix_at_all_is_noticed_once_ddp_has_met():
    assert "torch.gloo-strided" in run_ranks(_set_up, 2, "all", "ddp")[0]


@pytest.mark.parametrize(("off", "how"), [(None, "ddp"), ("torch.torn-file", "ddp"), (None, "on rank 0 alone")])
def test_ranks_that_compute_alike_get_no_warning_and_do_not_wait(off, how):
    assert run_ranks(_set_up, 3, off, how) == ["", "", ""]


def _after_a_restart():
    os.environ["TORCHELASTIC_RESTART_COUNT"] = "1"
    Ranks.of().store.set("fixes/1", "0 0.1.0 torch.gloo-strided")
    return _set_up(None, "on rank 0 alone")


def test_an_entry_of_an_earlier_attempt_is_not_compared():
    assert run_ranks(_after_a_restart, 2) == ["", ""]


def _after_a_change_of_mind():
    safe_modules.patch_all(exclude="torch.gloo-strided")
    if dist.get_rank() == 0:
        Accelerator(cpu=True).prepare(torch.utils.data.DataLoader([0]))
    return _set_up(None, "ddp")


def test_the_latest_selection_is_the_one_that_is_compared():
    assert run_ranks(_after_a_change_of_mind, 2) == ["", ""]


def _while_the_store_is_held(port):
    rank, warnings = int(os.environ["RANK"]), Warnings()
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    safe_modules.patch_all()
    job.FEW_RANKS, job._PATIENCE_SECONDS = 1, 0.5
    (watchdog := threading.Thread(target=store.wait, args=([f"stop {rank}"],))).start()
    time.sleep(0.5)
    torch.optim.SGD([torch.ones(1)])
    events.Reporter().warn("all the same")
    dist.TCPStore("127.0.0.1", port).set(f"stop {rank}", "")
    watchdog.join()
    return "all the same" in warnings.text


def test_a_thread_that_waits_on_the_store_holds_up_neither_an_optimizer_nor_a_log_line():
    host = dist.TCPStore("127.0.0.1", 0, is_master=True)
    assert run_ranks(_while_the_store_is_held, 2, host.port, backend=None) == [True, True]
