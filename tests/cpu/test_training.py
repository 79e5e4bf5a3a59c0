from scenarios.loaders import TestLoaders  # noqa: F401
from scenarios.trainer_loss import TestTrainerLoss  # noqa: F401
