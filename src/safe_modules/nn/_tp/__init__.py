"""Tensor parallelism for any head split: weights stay in equal chunks, and activations move to whole heads."""
