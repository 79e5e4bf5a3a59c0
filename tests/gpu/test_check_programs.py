from scenarios.check_programs import TestCheck  # noqa: F401
