"""The repros of the faults of resuming weights and optimizers."""
