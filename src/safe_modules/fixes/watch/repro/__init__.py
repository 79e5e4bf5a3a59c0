"""The repros of the faults that the watchers name."""
