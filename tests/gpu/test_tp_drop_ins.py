from scenarios.tp_attention import TestAttentionInAScript  # noqa: F401
from scenarios.tp_drop_ins import TestTensorParallelDropIns  # noqa: F401
from scenarios.tp_own_sums import TestOwnSums  # noqa: F401
