"""Watchers: whatever the fault, they name the cause of a hang, parted replicas or NaN weights, and change nothing.

Hazards: a false warning is worse than a miss. The training thread makes no collective here, and never waits for the
device or the store. The background thread never touches a tensor, and keeps no frame, group or model alive.

`following` has the hooks that all four share, and the other records have a file each. On the training thread,
`_progress` counts steps, `_weights` finds what they update, and `_replicas`, `_order`, `_finite` and `_loaders` gather
evidence. `_replicas` learns from `_copies` which ranks hold the same weights, and has `_sampler` take their sums.
`_zero3_order` chooses which of ZeRO-3's modules `_order` hears of.

`_thread` is the background thread. It runs `_samples`, which compares with a neighbour, and `_stalls`. They ask the
other ranks through `_roll_call`, and speak through `_findings`.
"""

from safe_modules.engine.fix import Names
from safe_modules.fixes._shared import READING_TENSORS, UNTRACED

C10D = "torch.distributed.distributed_c10d"

LOOKING = (
    UNTRACED,
    *READING_TENSORS,
    Names("torch", "nn.Module", "_parameters _modules"),
    Names("torch.distributed.fsdp._common_utils", "_FSDPState", "_handle _is_root"),
    Names("torch.distributed.fsdp._flat_param", "FlatParamHandle", "flat_param uses_sharded_strategy"),
    Names(
        "torch.distributed.fsdp._flat_param",
        "FlatParameter",
        "_local_shard? _param_infos? _params? _shard_param_infos?",
    ),
)
"""What reading a model's weights relies on."""
