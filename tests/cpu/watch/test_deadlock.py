"""The judgement of waits, against a model of blocking collectives, and NCCL's entries as torch's source writes them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safe_modules._probes.deadlock import Collective, Wait, find_deadlock
from safe_modules._probes.waits import wait_in
from safe_modules.fixes.watch._stall_message import Whereabouts, describe

GROUPS = {"all": (0, 1, 2, 3), "low": (0, 1), "high": (2, 3), "even": (0, 2)}
CALLS = [
    st.lists(st.tuples(st.sampled_from([g for g in GROUPS if rank in GROUPS[g]]), st.sampled_from("ab")), max_size=4)
    for rank in range(4)
]


def run(programs, asleep=()):
    """How many of its calls each rank finishes."""
    done = [0] * 4
    while True:
        now = [
            own[at] if at < len(own) and rank not in asleep else None
            for rank, (own, at) in enumerate(zip(programs, done, strict=True))
        ]
        ready = next((call for call in now if call and all(now[rank] == call for rank in GROUPS[call[0]])), None)
        if ready is None:
            return done
        done = [at + (rank in GROUPS[ready[0]]) for rank, at in enumerate(done)]


def waits_at(programs, done, asleep):
    waits = {}
    for rank, (own, at) in enumerate(zip(programs, done, strict=True)):
        begun = own[: at + (rank not in asleep)]
        reached = {group: sum(each == group for each, _ in begun) for group in GROUPS}
        if rank in asleep:
            continue
        if at == len(own):
            waits[rank] = Wait((), reached, has_left=True)
        else:
            group, name = own[at]
            waits[rank] = Wait((Collective(group, GROUPS[group], name, "gloo", reached[group]),), reached, True)
    return waits


@given(st.tuples(*CALLS), st.sets(st.integers(0, 3), max_size=2))
def test_a_rank_is_called_stuck_only_if_it_never_goes_on_and_always_if_no_rank_is_busy(programs, asleep):
    done, at_the_end = run(programs, asleep), run(programs)
    deadlock = find_deadlock(waits_at(programs, done, asleep))
    stuck = deadlock.ranks if deadlock else set()
    assert all(at_the_end[rank] == done[rank] < len(programs[rank]) for rank in stuck)
    if not asleep:
        assert stuck == {rank for rank in range(4) if done[rank] < len(programs[rank])}


def entry(group, number, name="all_reduce", state="scheduled", is_p2p=False):
    return {
        "process_group": (group, "undefined"),
        "profiling_name": f"nccl:{name}",
        "collective_seq_id": number,
        "is_p2p": is_p2p,
        "input_sizes": [[8]],
        "state": state,
        "retired": state == "completed",
        "timeout_ms": 600_000,
    }


def judged(*by_rank):
    waits = (wait_in(iter(entries), lambda group: [0, 1])[0] for entries in by_rank)
    return find_deadlock({rank: wait._replace(is_blocked=True) for rank, wait in enumerate(waits)})


def test_a_host_that_has_run_ahead_of_a_stuck_stream():
    """Both have enqueued the next step's all-reduces, but rank 0's wait behind one that rank 1 never makes."""
    next_step = [entry("0", 7), entry("0", 8)]
    assert judged([entry("1", 3), *next_step], [entry("1", 2, state="completed"), *next_step]).ranks == {0, 1}
    assert judged([entry("1", 3), *next_step], [entry("1", 3), *next_step]) is None


def test_the_parts_of_a_coalesced_call_are_never_retired():
    parts = [entry("0", 4, "send 0->1", is_p2p=True), entry("0", 4, "recv 0<-1", is_p2p=True)]
    assert wait_in(iter([*parts, entry("0", 4, "coalesced", "completed", True)]), lambda _: [0, 1])[0].collectives == ()
    under_way = [*parts, entry("0", 4, "coalesced", "started", True)]
    assert judged(under_way, under_way) is None
    assert judged(parts[:1], parts[:1]).ranks == {0, 1}
    assert judged(parts[:1], parts[1:]) is None


def test_a_rank_that_has_left_may_have_begun_the_collective():
    waiting = Wait((Collective("0", (0, 1), "all_reduce", "nccl", 5),), {"nccl:0": 5}, True)
    assert find_deadlock({0: waiting, 1: Wait((), {"0": 5}, has_left=True)}) is None
    assert find_deadlock({0: waiting, 1: Wait((), {"0": 4}, has_left=True)}).ranks == {0}


@pytest.mark.parametrize("places", [2, 500])
def test_a_stall_of_4096_ranks_fits_a_screen(places):
    def where(rank):
        first = rank - rank % 8
        collective = Collective(str(rank // 8), range(first, first + 8), "all_reduce", "nccl", 9)
        wait = Wait((collective,), {f"nccl:{rank // 8}": 9}, True) if rank != 3001 else Wait()
        return Whereabouts(wait, f"train.py:{rank % places}", "backward" * (rank != 3001), "in step 7")

    message = describe(
        {rank: where(rank) for rank in range(4096) if rank % 700 != 699}, 4096, None, None, 480, 600
    ).message
    lines = message.splitlines()
    assert len(lines) <= 12 and max(map(len, lines)) <= 160, message
    assert lines[1].split()[:2] == ["rank", "3001"] and "no answer" in lines[2]
