from __future__ import annotations

import functools

from safe_modules.engine.fix import Fix
from safe_modules.fixes.tp._sharding import Sharded, announce, torch_shards

FIX = Fix(
    id="torch.parallelize-position-bias",
    kinds=("repairs", "refuses"),
    added_in="0.2.0",
    symptom="After parallelize_module, T5's attention raises on the size of its position bias, or of its heads.",
    cause="Each rank computes some of the heads, but the attention still counts all of them, and has a bias for each.",
    remedy="Give each rank its own heads' bias, and sum the table's gradient, unless the script has sharded it.",
    log_lines=(
        "modeling_t5.py\nmust match the size of tensor b (...) at non-singleton dimension 1 && parallelize_module",
        "self.n_heads, self.key_value_proj_dim)\nis invalid for input of size && parallelize_module",
    ),
    shared_lines=(
        "modeling_t5.py\nmust match the size of tensor b (...) at non-singleton dimension 1",
        "self.n_heads, self.key_value_proj_dim)\nis invalid for input of size",
    ),
    links=("https://github.com/huggingface/transformers/issues/45109",),
)


@FIX.on(torch_shards)
def _narrow(sharded: Sharded) -> None:
    from safe_modules.nn._tp.exchange import Team
    from safe_modules.nn._tp.position_bias import is_t5_style, narrow_position_bias

    splits, group = sharded.splits(), sharded.mesh.get_group()
    on_repair = functools.partial(FIX.repaired, "gave each rank the position bias of its own attention heads")
    for name, module in sharded.model.named_modules() if group.size() > 1 else ():
        queries = splits.get(module._modules.get("q"))
        if queries is not None and queries.side == "output" and is_t5_style(module):
            narrow_position_bias(
                name or type(module).__name__, module, queries, Team(group), announce(FIX, group), on_repair
            )
