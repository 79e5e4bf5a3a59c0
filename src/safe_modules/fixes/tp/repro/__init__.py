"""The repros of tensor parallelism's faults. `torch` has the comparison with one process, which the others use too."""
