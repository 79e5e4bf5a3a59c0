from scenarios.tp_drop_ins import TestTensorParallelDropIns  # noqa: F401
