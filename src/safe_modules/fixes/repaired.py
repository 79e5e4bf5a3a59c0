"""Faults that we do not patch, because their releases are too old to run, but that `explain` should know."""

from safe_modules.engine.fix import Fix

REPAIRED = (
    Fix(
        id="deepspeed.nvme-partition-size",
        kinds=(),
        added_in="0.1.0",
        symptom='ZeRO-3 with parameters on NVMe dies with "start (0) + length (N) exceeds dimension size (1)".',
        cause="Gradient buffers were sized from the one-element stand-in of a partition on disk.",
        remedy="Upgrade: it is fixed in DeepSpeed 0.6.6. The releases before that do not import on torch 2.",
        affected="deepspeed 0.6.0 to 0.6.5",
        fixed_in="0.6.6",
        links=(
            "https://github.com/deepspeedai/DeepSpeed/issues/1858",
            "https://github.com/deepspeedai/DeepSpeed/issues/2002",
            "https://github.com/deepspeedai/DeepSpeed/pull/2011",
        ),
        log_lines=("start (...) + length (...) exceeds dimension size (1)",),
        no_diff_because="DeepSpeed has repaired it.",
    ),
)
