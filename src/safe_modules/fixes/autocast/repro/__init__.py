"""The repros of autocast's faults."""
