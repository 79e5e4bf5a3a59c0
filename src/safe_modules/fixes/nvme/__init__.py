"""ZeRO-Infinity: a job with its parameters or optimizer on NVMe trains, saves and resumes as it would in memory.

Hazards: a partition on disk leaves a one-element stand-in in `ds_tensor`, which code may take for the data. Reads and
writes are asynchronous, and the swap buffers are few.

Read `partitions` with `_partitions`, then `checkpoints` with `_optimizer`. `buffers` stands alone.
"""
