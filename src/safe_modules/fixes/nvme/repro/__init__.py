"""The repros of the faults of offload to NVMe."""
