from __future__ import annotations

from safe_modules.engine.fix import Fix
from safe_modules.fixes._tensor_parallel import Sharded, after_parallelize_module, align_attentions

ID = "torch.parallelize-heads"


def _align(sharded: Sharded) -> None:
    # A layer with no row-wise projection may get one from a later call.
    complete = [a for a in sharded.attentions() if any(split.side == "input" for split in a.splits.values())]
    align_attentions(ID, sharded, complete)


FIX = Fix(
    id=ID,
    symptom="After parallelize_module, attention raises \"shape '[..., -1, 128]' is invalid\".",
    cause="ColwiseParallel cuts equal chunks, which pass through a head unless the ranks divide the key heads.",
    remedy="Leave the weights as they are, and exchange activations so that each rank computes whole heads.",
    affected="torch 2.7.1 to 2.16.0, at least",
    links=("https://github.com/pytorch/torchtitan/issues/932",),
    hooks=(after_parallelize_module(_align),),
    no_diff_because="The head plan and the exchange take several hundred lines.",
)
