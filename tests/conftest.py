"""Scenarios run in forked ranks and patch there, so this process stays stock and its imports are shared."""

import os
import sys

import pytest
from hypothesis import settings

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("TORCH_EXTENSIONS_DIR", os.path.join(sys.prefix, "torch_extensions"))  # One for each stack.
os.environ.pop("SAFE_MODULES_DISABLE", None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

pytest.register_assert_rewrite("scenarios")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run every accident and combination, not a seeded share")
    parser.addoption("--simulated", action="store_true", help="run tests/gpu on a simulated device")


def pytest_configure(config):
    if config.getoption("simulated"):
        import simulated

        simulated.install()


def pytest_terminal_summary(terminalreporter):
    """What `make test-latest` is run for."""
    reports = (report for outcome in ("passed", "failed") for report in terminalreporter.stats.get(outcome, ()))
    verdicts = sorted(value for report in reports for name, value in report.user_properties if name == "verdicts")
    for fix_id, stock, patched in verdicts:
        if (stock, patched) != ("fault", "right"):
            terminalreporter.write_line(f"{fix_id}: {'needless' if stock == patched == 'right' else 'BROKEN'} here")
