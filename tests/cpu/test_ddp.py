from scenarios.ddp_circumstances import TestDdpCircumstances  # noqa: F401
from scenarios.ddp_no_harm import TestDdpNoHarm  # noqa: F401
from scenarios.ddp_patterns import TestDdpPatterns  # noqa: F401
from scenarios.ddp_recovery import TestDdpRecovery  # noqa: F401
from scenarios.ddp_warnings import TestDdpWarnings  # noqa: F401
