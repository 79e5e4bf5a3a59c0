from __future__ import annotations

import functools

from safe_modules.engine.fix import Fix
from safe_modules.fixes._tensor_parallel import (
    accept_uneven_widths,
    torch_shards,
)

FIX = Fix(
    id="torch.rowwise-uneven-width",
    kinds=("repairs",),
    added_in="0.1.0",
    symptom="After parallelize_module, an MLP whose width the ranks do not divide raises 'same reduction dim'.",
    cause="RowwiseParallel takes its input's full width to be the local width times the ranks.",
    remedy="Wrap the input as a DTensor of the layer's own width first.",
    affected="torch 2.7.1 to 2.16.0, at least",
    links=("https://github.com/pytorch/pytorch/issues/150336",),
    log_lines=("a and b must have same reduction dim",),
)


FIX.on(torch_shards)(functools.partial(accept_uneven_widths, FIX))
