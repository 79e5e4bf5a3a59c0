from scenarios.fsdp_optimizer_resume import TestFsdpOptimizerResume  # noqa: F401
