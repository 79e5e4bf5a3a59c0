import copy
import itertools
import pickle

import pytest
import torch
from torch import nn

from safe_modules.fixes._repro.ranks import random_tensor
from safe_modules.nn import ZeroLinear
from safe_modules.nn._zero_linear import ZeroLinearFunction


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=["real", "complex"])
@pytest.mark.parametrize("batch_shape", [(), (2,), (2, 1, 2)], ids=str)
def test_gradcheck_for_every_mix(batch_shape, dtype):
    for trains in itertools.product([False, True], [False, True], [False, True, None]):
        shapes = (*batch_shape, 3), (2, 3), (2,)
        operands = [
            None if train is None else random_tensor(*shape, seed=seed, dtype=dtype).requires_grad_(train)
            for seed, (shape, train) in enumerate(zip(shapes, trains, strict=True))
        ]
        if any(trains):
            assert torch.autograd.gradcheck(ZeroLinearFunction.apply, operands)
            assert torch.autograd.gradgradcheck(ZeroLinearFunction.apply, operands)


@pytest.mark.parametrize("shape", [(0, 3), (2, 2, 3)], ids=str)
def test_output_may_be_empty_or_changed_in_place(shape):
    layer, x = nn.Linear(3, 2), random_tensor(*shape, seed=0)
    outputs = layer(x), ZeroLinearFunction.apply(x, layer.weight, layer.bias)
    torch.testing.assert_close(*(torch.autograd.grad(y.relu_().sum(), list(layer.parameters())) for y in outputs))


def test_is_nn_linear_until_partitioned():
    plain, layer, x = nn.Linear(3, 2), ZeroLinear(3, 2), random_tensor(4, 3, seed=0)
    layer.load_state_dict(plain.state_dict())
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for variant in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), compiled):
        assert torch.equal(variant(x), plain(x))
