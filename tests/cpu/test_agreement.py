import os

import pytest
import torch.distributed as dist

from safe_modules.engine.agreement import Agreement
from safe_modules.fixes._ranks import announce
from safe_modules.testing import run_ranks
from scenarios import recorded_collectives


def test_agreement_is_per_group_and_makes_no_collective():
    def check():
        os.environ["SAFE_MODULES_AGREEMENT_TIMEOUT"] = "2"
        pair = dist.new_group([1, 2])
        with recorded_collectives() as names:
            if dist.get_rank() in (1, 2):
                announce("some.fix", pair)()
                announce("some.fix")  # A repeat must not count as another rank.
                with pytest.raises(RuntimeError, match=r"\[some.fix\].* not on in ranks 0, 3\."):
                    announce("some.fix")()
        assert not names

    run_ranks(check, 4)


def test_store_calls_do_not_grow_with_the_ranks():
    class Counting:
        def __init__(self):
            self.store, self.calls = dist.HashStore(), 0

        def __getattr__(self, name):
            self.calls += 1
            return getattr(self.store, name)

    store, ranks = Counting(), list(range(500))
    for agreement in [Agreement("some.fix", store, rank, ranks) for rank in ranks]:
        agreement()
        agreement()
    assert store.calls == 4 * len(ranks) + 1


@pytest.mark.parametrize("text", ["soon", "0", "nan"])
def test_a_bad_timeout_is_named(monkeypatch, text):
    monkeypatch.setenv("SAFE_MODULES_AGREEMENT_TIMEOUT", text)
    with pytest.raises(ValueError, match="SAFE_MODULES_AGREEMENT_TIMEOUT must be"):
        Agreement("some.fix", dist.HashStore(), 0, [0])
