import math
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.profiler import profile

from safe_modules._runtime.ranks import Ranks
from safe_modules.fixes.training._eval_loss import TokenMean, _per_example


def test_a_batch_with_labels_only_in_its_first_column_counts():
    """Aligned as a causal model's, such a batch has no labels at all."""
    alone = SimpleNamespace(process_index=0, num_processes=1, gradient_state=SimpleNamespace(end_of_dataloader=False))
    logits = torch.randn(2, 3, 5, generator=torch.Generator().manual_seed(0))
    labels = torch.tensor([[1, -100, -100], [2, 3, 4]])
    mean = TokenMean(alone, None)

    def step(scores, targets):
        mean.add(loss := cross_entropy(scores, targets), {"logits": scores[None]}, targets[None], None, 1)
        return loss, None, None

    for scores, targets in zip(logits, labels, strict=True):
        mean.checking(step)(scores, targets)
    assert mean.result(Ranks.of()) == pytest.approx(
        cross_entropy(logits.flatten(0, 1), labels.flatten()).item(), rel=1e-6
    )


def test_a_large_batch_takes_few_operators():
    with profile() as profiler:
        sums, counts = _per_example(torch.zeros(4096, 2), torch.zeros(4096, dtype=torch.int64))
    assert (sums, counts) == (pytest.approx([math.log(2)] * 4096), [1] * 4096)
    assert sum(event.name == "aten::cross_entropy_loss" for event in profiler.events()) == 1
