"""DDP with a static graph equals one process when it accumulates gradients from its first step on."""

from safe_modules.repro import Outcome
from safe_modules.repro._ddp import compare


def check(device: str) -> Outcome:
    return compare(device, [[(True, True)] * 3] * 3, {"static_graph": True}, known_error="expect_autograd_hooks_")
