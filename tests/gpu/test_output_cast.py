from scenarios.output_cast import TestOutputCast  # noqa: F401
