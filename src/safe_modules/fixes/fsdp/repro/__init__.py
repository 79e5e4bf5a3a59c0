"""The repros of FSDP's faults."""
