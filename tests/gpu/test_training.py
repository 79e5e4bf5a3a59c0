from scenarios.epochs import TestEpochs  # noqa: F401
from scenarios.loaders import TestLoaders  # noqa: F401
from scenarios.loss_history import TestLossHistory  # noqa: F401
from scenarios.schedules import TestSchedules  # noqa: F401
from scenarios.shared_seeds import TestSharedSeeds  # noqa: F401
from scenarios.trainer_loss import TestTrainerLoss  # noqa: F401
