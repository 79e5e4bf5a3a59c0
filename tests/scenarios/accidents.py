"""Puts a rank in the circumstances of a cluster."""

import torch.distributed as dist

import safe_modules
from safe_modules._runtime import ranks
from safe_modules.fixes.watch import _thread
from safe_modules.fixes.watch.following import FOLLOWING


def restart():
    """Leave the store as it is and forget all else, as after a torchrun restart. Every rank calls it."""
    dist.barrier()
    ranks._shared.clear()


def lose_the_store():
    """torch gives an MPI group this placeholder. Its builds on the package index have no MPI."""
    groups = dist.distributed_c10d._world.pg_map
    lose_the_store.placeholder = dist.Store()
    groups[dist.group.WORLD] = groups[dist.group.WORLD][0], dist.PrefixStore("0/", lose_the_store.placeholder)


def stop_the_watchers():
    """For a test that counts the store's keys, of which their thread writes a few at its own pace."""
    safe_modules.unpatch_all()
    _thread._stop()
    safe_modules.patch_all(exclude=[fix.id for fix in FOLLOWING.serves])


def keys_in_the_store():
    dist.barrier()
    count = dist.distributed_c10d._get_default_store().num_keys()
    dist.barrier()
    return count
