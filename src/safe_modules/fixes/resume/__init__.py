"""Resuming weights and optimizers: after a load, they hold exactly what was saved, or the load says why not.

Hazards: a new optimizer has no state, and a distributed checkpoint loads only the keys that it is asked for. torch
makes an optimizer create its state by a step on zeros, which is not without effect.

Read `optimizer_state` with `_dummy_step` and `_named_state`, then `dcp_fresh_optimizer` with `_templates`. The logic of
`fsdp_optimizer` is in `safe_modules/checkpoint/`, beside its drop-in. The data's place is restored in `data/`.
"""
