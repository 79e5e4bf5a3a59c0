from scenarios.saving import TestSaving  # noqa: F401
