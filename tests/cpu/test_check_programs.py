from scenarios.check_programs import TestCheck, TestCheckOnTheCpu  # noqa: F401
