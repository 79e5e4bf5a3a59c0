"""Scenarios run in forked ranks and patch there, so this process stays stock and its imports are shared."""

import compileall
import contextlib
import gc
import os
import sys
from pathlib import Path

import pytest

import diff_scenarios
import safe_modules
from safe_modules.repro import warm_up

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is built.
os.environ.setdefault("TORCH_EXTENSIONS_DIR", os.path.join(sys.prefix, "torch_extensions"))  # One for each stack.
os.environ.pop("COLUMNS", None)
for name in ("DISABLE", "ONLY", "STRICT", "REPORT", "STOP_ON_FAULT"):
    os.environ.pop(f"SAFE_MODULES_{name}", None)

with contextlib.suppress(ModuleNotFoundError):  # tests/gpu skips what needs it.
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")

pytest.register_assert_rewrite("scenarios")
pytest_plugins = ["collection", "selection"]


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run every accident and combination, not a seeded share")
    parser.addoption("--simulated", action="store_true", help="run tests/gpu on a simulated device")
    parser.addoption("--rehearse", action="store_true", help="run tests/gpu on the CPU, launched as for a GPU")
    parser.addoption("--diffs", choices=("own", "all"), help="run these scenarios on the diffs in patches/")


def pytest_configure(config):
    config.addinivalue_line("markers", "on_diffs: runs only with --diffs")
    if config.getoption("simulated"):
        import simulated

        simulated.install()


def pytest_ignore_collect(collection_path, config):
    """The libraries see the simulated device from their import on, so it needs a test run of its own."""
    left_out = "cpu" if config.getoption("simulated") else "simulated"
    return collection_path == Path(__file__).with_name(left_out) or None


def pytest_collection_modifyitems(config, items):
    left_out = set()
    if config.getoption("simulated"):
        from simulated.limits import can_run

        left_out |= {item for item in items if not can_run(item)}
    if diffs := config.getoption("diffs"):
        left_out |= set(items) - set(diff_scenarios.choose(items, everything=diffs == "all"))
    else:
        left_out |= {item for item in items if item.get_closest_marker("on_diffs")}
    config.hook.pytest_deselected(items=[item for item in items if item in left_out])
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session")
def _launcher(pytestconfig):
    import with_diffs
    from scenarios.launcher import Launcher

    # Under PYTHONDONTWRITEBYTECODE each rank would compile again whatever a fix imports when it first acts.
    compileall.compile_dir(safe_modules.__path__[0], quiet=2)
    warm_up()
    # A collection in a fork writes to every object that it inherited, and so copies the heap.
    os.register_at_fork(after_in_child=gc.freeze)
    with with_diffs.launcher() if pytestconfig.getoption("diffs") else contextlib.closing(Launcher()) as launcher:
        yield launcher


@pytest.fixture(autouse=True)
def _patched_ranks_share_a_launcher(request, _launcher):
    from scenarios.launcher import Launcher

    is_usable = diff_scenarios.can_use_a_launcher(request.node)
    assert is_usable or not request.config.getoption("diffs"), "only the launcher has the diffs"
    Launcher.current = _launcher if is_usable else None


def pytest_terminal_summary(terminalreporter):
    """What `make test-latest` is run for."""
    reports = (report for outcome in ("passed", "failed") for report in terminalreporter.stats.get(outcome, ()))
    verdicts = sorted(value for report in reports for name, value in report.user_properties if name == "verdicts")
    for fix_id, stock, patched in verdicts:
        if (stock, patched) != ("fault", "right"):
            terminalreporter.write_line(f"{fix_id}: {'needless' if stock == patched == 'right' else 'BROKEN'} here")
