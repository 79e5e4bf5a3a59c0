"""Losses and schedules: they do not depend on the number of ranks, the accumulation steps, or a restart.

Hazards: a script may already make up for Trainer's factor in its own loss. A checkpoint holds a best metric, which must
not be compared with figures on another scale when a job adopts or drops a fix.

`schedules`, `short_accumulation`, `pipeline_scale` and `adapters` each stand alone. Then read `loss_scale` with
`_item_count` and `_own_scaling`, `eval_loss` with `_eval_loss`, and last `loss_history` with `_history`.
"""
