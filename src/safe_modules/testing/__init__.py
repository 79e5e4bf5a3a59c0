"""Real ranks on one machine, for this project's tests and for yours."""

from safe_modules.testing._fsdp import enable_cpu_fsdp
from safe_modules.testing._ranks import RankFailure, run_ranks

__all__ = ["RankFailure", "enable_cpu_fsdp", "run_ranks"]
