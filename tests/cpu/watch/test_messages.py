import pytest

from safe_modules.fixes.watch import _finite


@pytest.mark.parametrize(("size", "where"), [(2, "on every rank at once."), (3, "on every rank that answered.")])
def test_a_silent_rank_is_not_spoken_for(size, where):
    answers = dict.fromkeys((0, 1), _finite.Onset(8, "loss", 8, 8))
    finding = _finite.explain(_finite.BadWeights(["weight"], 9, 7), answers, size)
    assert f"The loss was first not finite in step 8 {where}" in finding.message
