from scenarios.zero_gradients import TestZeroGradients  # noqa: F401
from scenarios.zero_nvme import TestZeroNvme  # noqa: F401
