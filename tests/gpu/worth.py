"""The order in which `make test-gpu` runs the tests, since it may not have time for all."""

import collections
from fnmatch import fnmatch

# Patterns for a test's id. `?` stands for a bracket.
TIERS = (
    # The founding fixes: ZeRO's linear, the output cast, FSDP's optimizer resume, attention's heads; and DDP's.
    """
    *patched?deepspeed.zero-linear-* *patched?accelerate.output-cast? *patched?accelerate.fsdp-optimizer-resume?
    *patched?*-head-split? *patched?torch.parallelize-heads? *patched?torch.ddp-unused-parameters?
    """,
    # The collectives that we add, and their streams.
    "*test_streams.py* *patched?*-branches? *patched?*-gradients? *bucket-swap? *flags_go_on_its_own_stream*",
    # Healthy runs.
    "*::TestNoHarm::*",
    # The watchers, which read NCCL's Flight Recorder and the device's weights.
    "*::watch/*",
    # The founding fixes at length.
    "*::zero/linear::* *::autocast/output_cast::* *::resume/fsdp_optimizer::* *::tp/attention::* *::ddp/patterns::*",
    "*test_repros.py*",
    "*",
)
LAST = "*nvme* *::check/*"
"""NVMe's op takes minutes to compile, and a check starts its job four times."""


def _tier(test_id):
    def matches(patterns):
        return any(fnmatch(test_id, pattern) for pattern in patterns.split())

    return len(TIERS) if matches(LAST) else next(number for number, each in enumerate(TIERS) if matches(each))


def in_order(items):
    """Within a tier, each class's first test comes before any class's second."""
    taken, places = collections.Counter(), {}
    for item in items:
        key = _tier(item.nodeid), item.parent.nodeid
        places[item] = key[0], taken[key]
        taken[key] += 1
    return sorted(items, key=places.__getitem__)
