"""The repros of the faults of loaders and samplers."""
