"""The repros of the faults of losses and schedules."""
