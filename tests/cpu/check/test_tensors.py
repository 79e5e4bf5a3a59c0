"""The sketches of a tensor's shards add up to its own, wherever it is cut."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from safe_modules._check.records import Box, Span
from safe_modules._check.tensors import Store, sketch

SHAPES = st.lists(st.integers(1, 6), max_size=4).map(tuple)


def whole_of(shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def assert_adds_up(parts, whole):
    total = [sum(values) for values in zip(*parts, strict=True)]
    assert math.dist(total, wanted := sketch(whole, tuple(whole.shape))) < 1e-4 * math.hypot(*wanted)


@given(SHAPES, st.data())
def test_flat_shards(shape, data):
    whole = whole_of(shape)
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, whole.numel()), max_size=3))), whole.numel()]
    assert_adds_up([sketch(whole.flatten()[a:b], shape, Span(a, b)) for a, b in itertools.pairwise(cuts)], whole)


@given(SHAPES.filter(bool), st.data())
def test_interleaved_shards_of_any_dimension(shape, data):
    whole, dimension = whole_of(shape), data.draw(st.integers(0, len(shape) - 1))
    parts = []
    for first in (0, 1):
        held = range(first, shape[dimension], 2)
        runs = [(Span(0, size),) for size in shape]
        runs[dimension] = tuple(Span(index, index + 1) for index in held)
        values = whole.index_select(dimension, torch.tensor(held, dtype=torch.long))
        parts.append(sketch(values, shape, Box(tuple(runs))))
    assert_adds_up(parts, whole)


def test_one_wrong_element_shows():
    changed = (whole := whole_of((40, 30))).clone()
    changed[17, 3] += 10
    assert math.dist(sketch(whole, (40, 30)), sketch(changed, (40, 30))) > 10


def test_the_store_keeps_equal_tensors_once_and_stops_at_its_limit(tmp_path):
    store, weights = Store(tmp_path), whole_of((64, 64)).bfloat16()
    store.limit = 1.5 * weights.nbytes
    assert (key := store.put(weights)) == store.put(weights.clone()) and store.get(key).equal(weights)
    with pytest.raises(MemoryError):
        store.put(weights + 1)
