"""The engine's rank agreement, over a torch process group."""

from __future__ import annotations

from typing import Any

from safe_modules.engine.agreement import Agreement


def announce(fix_id: str, group: Any = None) -> Agreement:
    """Say that this rank has the fix on. Call the result before the fix first communicates over `group`."""
    import torch.distributed as dist

    group = dist.group.WORLD if group is None else group
    store = dist.distributed_c10d._get_process_group_store(group)
    return Agreement(fix_id, store, dist.get_rank(), dist.get_process_group_ranks(group))
