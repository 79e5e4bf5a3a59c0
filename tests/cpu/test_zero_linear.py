from scenarios.zero_linear import TestZeroLinear  # noqa: F401
