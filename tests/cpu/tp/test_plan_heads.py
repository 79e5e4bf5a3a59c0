import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from safe_modules.nn import HeadSplitError, plan_heads

HEAD_COUNTS = st.integers(1, 256).flatmap(
    lambda heads: st.tuples(st.just(heads), st.sampled_from([n for n in range(1, heads + 1) if heads % n == 0]))
)


@settings(max_examples=400)
@given(HEAD_COUNTS, st.integers(1, 128))
@example((256, 8), 128)
def test_every_query_is_computed_once_with_its_own_key_head(counts, ranks):
    heads, kv_heads = counts
    plan = plan_heads(heads, kv_heads, ranks)
    assert len(plan) == ranks
    assert [query for share in plan for query in share.query_heads] == list(range(heads))
    assert {len(share.query_heads) for share in plan} <= {heads // ranks, -(-heads // ranks)}
    for share in plan:
        paired = [head for head in share.kv_heads for _ in range(share.queries_per_kv_head)]
        assert paired == [query * kv_heads // heads for query in share.query_heads]
        if kv_heads % ranks == 0 or ranks % kv_heads == 0:
            assert len(share.kv_heads) == len(set(share.kv_heads)) <= max(1, kv_heads // ranks)


@given(HEAD_COUNTS, st.integers(1, 128))
def test_error_names_the_rank_counts_that_split_evenly(counts, ranks):
    even = [n for n in range(1, 257) if counts[0] % n == counts[1] % n == 0]
    if ranks in even:
        assert plan_heads(*counts, ranks, uneven="error") == plan_heads(*counts, ranks)
    else:
        with pytest.raises(HeadSplitError, match=rf"over {ranks} ranks .*: {', '.join(map(str, even))}\)"):
            plan_heads(*counts, ranks, uneven="error")


@pytest.mark.parametrize("arguments", [(0, 1, 1), (4, 2, -1), (4.0, 2, 2), (4, 3, 2), (4, 2, 2, "ignore")])
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match=r"must be|equal groups"):
        plan_heads(*arguments)
