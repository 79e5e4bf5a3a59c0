from __future__ import annotations

import functools

from safe_modules.engine.fix import Fix
from safe_modules.fixes._tensor_parallel import accept_uneven_widths, after_parallelize_module

ID = "torch.rowwise-uneven-width"

FIX = Fix(
    id=ID,
    symptom="After parallelize_module, an MLP whose width the ranks do not divide raises 'same reduction dim'.",
    cause="RowwiseParallel takes its input's full width to be the local width times the ranks.",
    remedy="Wrap the input as a DTensor of the layer's own width first.",
    affected="torch 2.7.1 to 2.16.0, at least",
    links=(),
    log_lines=("a and b must have same reduction dim",),
    hooks=(after_parallelize_module(functools.partial(accept_uneven_widths, ID)),),
)
