"""DistributedDataParallel: after each step, every rank holds the average of all the ranks' gradients.

Hazards: every rank must launch its all-reduces in one order, across all process groups. gloo and NCCL pair collectives
by that order alone, so one that is out of place corrupts the sums with no error.

`static_graph`, `reentrant_checkpointing` and `gloo` each stand alone. `unused_parameters` and
`unaveraged_gradients` hold only records and wrappers. Their logic is in `safe_modules/ddp/`, beside the drop-in, and
the docstring of that package says in which order to read it.
"""
