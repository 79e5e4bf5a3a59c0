from scenarios.tp_models import TestTensorParallelModels  # noqa: F401
