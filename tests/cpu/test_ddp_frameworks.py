from scenarios.ddp_frameworks import TestDdpFrameworks  # noqa: F401
