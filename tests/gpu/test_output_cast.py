from scenarios.autocast import TestAutocast  # noqa: F401
from scenarios.output_cast import TestOutputCast  # noqa: F401
