from __future__ import annotations

import functools
from typing import Any

from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import BugReport, Fix
from safe_modules.fixes._tensor_parallel import (
    Sharded,
    align_attentions,
    torch_shards,
)

FIX = Fix(
    id="torch.parallelize-heads",
    kinds=("repairs", "refuses"),
    added_in="0.1.0",
    symptom="After parallelize_module, attention raises \"shape '[..., -1, 128]' is invalid\".",
    cause="ColwiseParallel cuts equal chunks, which pass through a head unless the ranks divide the key heads.",
    remedy="Leave the weights as they are, and exchange activations so that each rank computes whole heads.",
    affected="torch 2.7.1 to 2.16.0, at least",
    links=("https://github.com/pytorch/torchtitan/issues/932",),
    log_lines=("shape '[..., -1, ...]' is invalid for input of size",),
    no_diff_because="The head plan and the exchange take several hundred lines.",
    bug_report=BugReport(
        title="ColwiseParallel cuts through an attention head unless the ranks divide the key heads",
        proposal=(
            "Let ColwiseParallel and RowwiseParallel be told the width of a head, so that they shard whole heads, "
            "and replicate a key head for the ranks that share it. At least they could then refuse such a split when "
            "the plan is applied, and say why."
        ),
    ),
)

_refusals: Slot[Any] = Slot("refusal")


@FIX.on(torch_shards)
def _align(sharded: Sharded) -> None:
    from safe_modules.nn import HeadSplitError

    # A layer with no row-wise projection may get one from a later call.
    complete = [a for a in sharded.attentions() if any(split.side == "input" for split in a.splits.values())]
    for attention in complete:
        if refusal := _refusals.pop(attention.module):
            refusal.remove()
    try:
        align_attentions(FIX, sharded, complete)
    except HeadSplitError as error:
        if not (sharded.may_be_unfinished and any(a.lacks_keys_or_values() for a in complete)):
            raise
        _refusals.set(sharded.model, sharded.model.register_forward_pre_hook(functools.partial(_refuse, error)))


def _refuse(error: Exception, *_: object) -> None:
    raise error
