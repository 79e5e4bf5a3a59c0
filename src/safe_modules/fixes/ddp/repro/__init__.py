"""The repros of DDP's faults."""
