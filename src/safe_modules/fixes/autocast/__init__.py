"""Autocast: a model computes in the precision that the script asked for, with its current weights.

Hazards: dynamo traces these wrappers, so they must not break its graph. Trainer and DeepSpeed open autocast regions
too, and those are not the script's own.

Read `stale_weights`, then `prepared_models`. The output cast's logic is in `nn/_output_cast`, beside its drop-in.
"""
