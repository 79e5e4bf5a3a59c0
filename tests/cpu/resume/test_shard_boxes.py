import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from safe_modules.checkpoint._shards import boxes


@given(st.lists(st.integers(1, 5), max_size=4), st.data())
def test_boxes_cover_exactly_the_range_in_order(shape, data):
    start = data.draw(st.integers(0, math.prod(shape)))
    stop = data.draw(st.integers(start, math.prod(shape)))
    elements = torch.arange(math.prod(shape)).view(shape)
    covered = []
    for offsets, sizes in boxes(tuple(shape), start, stop):
        covered += elements[tuple(slice(o, o + n) for o, n in zip(offsets, sizes, strict=True))].flatten().tolist()
    assert covered == list(range(start, stop))
