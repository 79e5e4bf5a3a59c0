from scenarios.resume_anywhere import TestResumeAnywhere  # noqa: F401
from scenarios.resume_bitsandbytes import TestBitsandbytes  # noqa: F401
from scenarios.resume_data import TestResumeData  # noqa: F401
from scenarios.resume_loops import TestResumeLoops  # noqa: F401
from scenarios.resume_optimizer import TestResumeOptimizer  # noqa: F401
from scenarios.resume_trainer import TestResumeTrainer  # noqa: F401
from scenarios.resume_weights import TestResumeWeights  # noqa: F401
