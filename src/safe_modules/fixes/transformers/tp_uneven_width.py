from __future__ import annotations

import functools

from safe_modules.engine.fix import Fix
from safe_modules.fixes._tensor_parallel import accept_uneven_widths, after_transformers_4

ID = "transformers.tp-uneven-width"

FIX = Fix(
    id=ID,
    symptom="With tp_plan=\"auto\", an MLP whose width the ranks do not divide raises 'must have same reduction dim'.",
    cause="The row-wise style takes its input's full width to be the local width times the ranks.",
    remedy="Wrap the input as a DTensor of the layer's own width first.",
    affected="transformers 4.55.2, at least; not 5.27.1",
    links=(),
    hooks=(after_transformers_4(functools.partial(accept_uneven_widths, ID)),),
    only_where_targets_exist=True,
    no_diff_because="transformers 5 has replaced this code.",
)
