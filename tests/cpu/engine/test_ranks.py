"""How ranks pair up: after a restart, far apart, alone, and on groups with no store."""

import datetime
import os
import time

import pytest
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from safe_modules._runtime.ranks import Ranks, uses_nccl
from safe_modules.fixes._repro import Warnings
from safe_modules.testing import run_ranks
from scenarios import recorded_collectives
from scenarios.accidents import lose_the_store, restart


def test_agreement_is_per_group_and_makes_no_collective():
    def check():
        os.environ["SAFE_MODULES_AGREEMENT_TIMEOUT"] = "2"
        pair = dist.new_group([1, 2])
        with recorded_collectives() as names:
            if dist.get_rank() in (1, 2):
                assert Ranks.of(pair).all_have("some.fix")
                Ranks.of().announce("some.fix")  # A repeat must not count as another rank.
                with pytest.raises(RuntimeError, match=r"\[some.fix\].* not on in ranks 0, 3\."):
                    Ranks.of().all_have("some.fix")
        assert not names

    run_ranks(check, 4)


def test_after_a_collective_a_rank_without_the_fix_turns_it_off_for_all():
    def check():
        ranks, warnings = Ranks.of(), Warnings()
        if ranks.rank:
            ranks.announce("some.fix")
        dist.barrier()
        verdicts = [ranks.all_have("some.fix", have_met=True)] if ranks.rank else []
        dist.barrier()
        return [*verdicts, ranks.all_have("some.fix")], warnings.text.count("not on in rank 0.")  # Rank 0 comes late.

    assert run_ranks(check, 3) == [([False], 1), ([False, False], 1), ([False, False], 1)]


def test_a_slow_rank_is_waited_for_as_long_as_the_group_would():
    def check():
        patient, hasty = (dist.new_group(timeout=datetime.timedelta(seconds=seconds)) for seconds in (600, 2))
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match="after 2 s it is not on in rank 1"):
                Ranks.of(hasty).all_have("some.fix")
        time.sleep(4 * dist.get_rank())
        return Ranks.of(patient).all_have("some.fix")

    assert run_ranks(check, 2) == [True, True]


def test_an_attempt_that_died_while_announcing_does_not_block_the_next():
    def check():
        if dist.get_rank() == 1:
            Ranks.of().store.add("some.fix/1", 1)
        restart()
        return Ranks.of().all_have("some.fix")

    assert run_ranks(check, 2) == [True, True]


def test_a_rank_that_comes_back_from_a_restart_without_the_fix_is_noticed():
    def check():
        verdicts = []
        for attempt in range(3):
            if has_it := (attempt, dist.get_rank()) != (2, 0):
                Ranks.of().announce("some.fix")
            dist.barrier()
            verdicts += [Ranks.of().all_have("some.fix", have_met=True)] if has_it else []
            restart()
        return verdicts

    assert run_ranks(check, 3) == [[True, True], [True, True, False], [True, True, False]]


def test_ranks_with_no_store_are_taken_on_trust():
    def check():
        lose_the_store()
        ranks = Ranks.of()
        return (
            ranks.store,
            ranks.all_have("some.fix"),
            ranks.run_library("key", lambda: ranks.from_first(ranks.rank)),
        )

    assert run_ranks(check, 2) == [(None, True, 0)] * 2


def test_the_fake_back_end_has_no_peers():
    def check():
        dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=64)
        return Ranks.of().all_have("some.fix"), Ranks.of().gather(lambda: 7)

    assert run_ranks(check, 1, backend=None) == [(True, [7])]


def test_a_job_of_one_process_does_not_use_the_programs_group():
    assert run_ranks(lambda: Ranks.of_job(0, 1).gather(dist.get_rank), 2) == [[0], [1]]


def test_one_ranks_error_is_every_ranks():
    def check():
        with pytest.raises(FileNotFoundError) as caught, Ranks.of().failing_together():
            if dist.get_rank() == 1:
                raise FileNotFoundError("no shard")
        return str(caught.value)

    assert run_ranks(check, 2) == ["on rank 1: no shard"] * 2


@pytest.mark.parametrize(("backend", "expected"), [("gloo", False), ("nccl", True), ("cpu:gloo,cuda:nccl", True)])
def test_nccl_is_found_beside_another_back_end(backend, expected):
    def check():
        groups = dist.distributed_c10d._world.pg_map  # This build has no NCCL to make such a group with.
        groups[dist.group.WORLD] = backend, groups[dist.group.WORLD][1]
        return uses_nccl(dist.group.WORLD)

    assert run_ranks(check, 1) == [expected]


@pytest.mark.parametrize("text", ["soon", "0", "nan", "1e99"])
def test_a_bad_timeout_is_named(text):
    def check():
        os.environ["SAFE_MODULES_AGREEMENT_TIMEOUT"] = text
        with pytest.raises(ValueError, match="SAFE_MODULES_AGREEMENT_TIMEOUT must be"):
            Ranks.of().all_have("some.fix")

    run_ranks(check, 2)
