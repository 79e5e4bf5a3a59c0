from scenarios.zero_gradients import TestZeroGradients  # noqa: F401
from scenarios.zero_loops import (  # noqa: F401
    TestZeroDiscardedBatch,
    TestZeroLoadedWeights,
    TestZeroReusedBlock,
    TestZeroSettings,
)
from scenarios.zero_nvme import TestZeroNvme  # noqa: F401
from scenarios.zero_saves import TestZeroSaves  # noqa: F401
