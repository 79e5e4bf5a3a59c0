from scenarios.no_harm import TestNoHarm  # noqa: F401
