"""Users who share a checkpoint."""

import os
import struct

import pytest
import torch
from accelerate import Accelerator

OWNER, TEAMMATE = 1234, 2345
ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")


def acl_for_the_teammate():
    """Its mask shows as the group's bits of the mode, though the group may not read."""
    owner, user, group, mask, others = 1, 2, 4, 16, 32
    entries = [(owner, 7, -1), (user, 7, TEAMMATE), (group, 0, -1), (mask, 7, -1), (others, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in entries)


def small_job():
    accelerator = Accelerator(cpu=True)
    model = torch.nn.Linear(4, 1)
    accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    return accelerator, model
