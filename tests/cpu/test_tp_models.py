from scenarios.tp_models import TestTensorParallelModels  # noqa: F401
from scenarios.tp_unusual import TestUnusualLayers  # noqa: F401
