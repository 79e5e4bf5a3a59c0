"""Tensor parallelism: a sharded model computes what the whole one does, for any heads and widths.

Hazards: weights stay in the library's equal chunks, so that checkpoints load unpatched; only activations move. A script
may already sum a partial gradient by hand, and it must not be summed twice.

Read `_sharding` first. It has the moments at which torch and transformers shard a model, and the repairs that are made
then. Each other file attaches those repairs to its faults; begin with `heads`. The logic is in `nn/_tp/`, beside the
drop-ins, and starts from `plan`.
"""
