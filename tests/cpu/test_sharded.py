from scenarios.sharded_fsdp1 import TestFsdp1Clipping, TestFsdp1Scaler  # noqa: F401
from scenarios.sharded_fsdp2 import TestFsdp2Branches, TestOptimizerBeforeSharding  # noqa: F401
