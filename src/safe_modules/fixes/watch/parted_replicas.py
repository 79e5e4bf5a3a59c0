"""Copies of a weight that should be equal on several ranks, and are not."""

from __future__ import annotations

from typing import Any

from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import DDP
from safe_modules.fixes.watch import LOOKING
from safe_modules.fixes.zero import ENGINE

PARTED = Fix(
    id="torch.parted-replicas",
    kinds=("warns",),
    added_in="0.3.0",
    symptom="The ranks' copies of a weight differ, from the start or later, and each trains a model of its own.",
    cause="The libraries average gradients, and never compare the weights that those are applied to.",
    remedy="Compare exact fingerprints now and then, and name the parameter, the odd rank and the likely cause.",
    relies_on=(
        *LOOKING,
        Names(DDP, "DistributedDataParallel", "reducer? process_group parameters_to_ignore _comm_hooks? _join_config"),
        Names(DDP, "DistributedDataParallel", "require_backward_grad_sync"),
        Names("torch.distributed.fsdp._init_utils", "_init_process_group_state_for_hybrid_shard", "_inter_node_pg"),
        Names("torch.distributed.fsdp._init_utils", "_init_runtime_state", "_comm_hook _sync_gradients"),
        Names(ENGINE, "DeepSpeedEngine", "seq_data_parallel_group enable_backward_allreduce"),
    ),
)


@PARTED.precedes(DDP, "DistributedDataParallel._ddp_init_helper", "self", "parameters")
def _reducer_is_built(ddp: Any, /, parameters: Any, *_: Any, **__: Any) -> None:
    from safe_modules.fixes.watch import _replicas

    _replicas.note_ddp(ddp, parameters)


@PARTED.precedes(DDP, "DistributedDataParallel.__init__")
def _ddp_is_built(ddp: Any, /, *_: Any, **__: Any) -> None:
    from safe_modules.fixes.watch import _replicas

    _replicas.note_a_new_ddp(ddp)


@PARTED.precedes("torch.distributed", "Reducer.prepare_for_backward")
def _reducer_is_armed(reducer: Any, /, *_: Any, **__: Any) -> None:
    from safe_modules.fixes.watch import _replicas

    _replicas.note_armed(reducer)
