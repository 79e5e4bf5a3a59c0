"""Chooses the quick tests, and a share of the others that fits a given time. docs/testing.md says how it is used."""

import collections
import json
import os
import random
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
DURATIONS = ROOT / "tests" / "durations.json"
_SECONDS_IF_NEW = 2.0
_COMMITS_IN_A_CHANGE = 20

# The first pattern that a changed file fits gives its subjects. `\1` is the name of its folder.
_SUBJECTS_OF_FILES = {
    r"(?:src/safe_modules/fixes|tests/cpu|tests/scenarios)/([a-z]\w*)/": r"\1",
    r"src/safe_modules/(ddp|cli)/": r"\1",
    r"src/safe_modules/nn/_output_cast": "autocast",
    r"src/safe_modules/nn/_zero_linear": "zero",
    r"src/safe_modules/nn/": "tp",
    r"src/safe_modules/checkpoint/": "resume",
    r"src/safe_modules/_check/|tests/check/": "check",
    r"src/safe_modules/_probes/": "watch check",
    r"src/": "engine no_harm",
    r"patches/|tools/": "upstream",
    r"examples/": "docs",
}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the quick tests, and any --share")
    parser.addoption("--share", type=float, metavar="SECONDS", help="run about this much of the other tests")
    parser.addoption("--record-durations", action="store_true", help="write the times into tests/durations.json")


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: a scenario that --quick runs")
    config.addinivalue_line("markers", "slow: a test that --quick leaves out, though it is no scenario")


def is_quick(item):
    marks = {marker.name for marker in item.iter_markers()}
    return "quick" in marks or marks.isdisjoint({"scenario", "slow"})


@pytest.hookimpl(trylast=True)  # A share is drawn from what -m, -k and the others leave.
def pytest_collection_modifyitems(config, items):
    chosen = _chosen(items, config)
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]


def _chosen(items, config):
    quick, seconds = config.getoption("quick"), config.getoption("share")
    if not quick and seconds is None:
        return set(items)
    first = {item for item in items if quick and is_quick(item)}
    if not seconds:
        return first
    base = os.environ.get("BASE") or f"HEAD~{_COMMITS_IN_A_CHANGE}"
    touched = subjects_of(_git("diff", "--name-only", base, "--").splitlines())
    others = [item for item in items if item not in first]
    return first | share(others, seconds, touched, _git("rev-parse", "HEAD"), _durations())


def share(items, seconds, subjects, commit, durations):
    """The touched subjects get up to two thirds of the time, and all tests have the same chance of the rest.

    Each commit draws anew, so no test is left out for good.
    """
    shuffled = sorted(items, key=lambda item: item.nodeid)
    random.Random(commit).shuffle(shuffled)
    touched = [item for item in shuffled if any(map(item.get_closest_marker, subjects))]
    taken, spent = set(), 0.0
    for candidates, limit in ((touched, seconds * 2 / 3), (shuffled, seconds)):
        for item in candidates:
            if spent < limit and item not in taken:
                taken.add(item)
                spent += durations.get(_function_of(item.nodeid), _SECONDS_IF_NEW)
    return taken


def subjects_of(files):
    subjects = set()
    for file in files:
        found = ((re.match(pattern, file), names) for pattern, names in _SUBJECTS_OF_FILES.items())
        subjects.update(next((match.expand(names) for match, names in found if match), "").split())
    return subjects


def _git(*arguments):
    """Empty in a copy that has no history."""
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True).stdout


def _function_of(nodeid):
    """The same on every device, and for all of a test's settings."""
    return re.sub(r"^tests/\w+/(test_scenarios.py::)?", "", nodeid.partition("[")[0])


def _durations():
    return json.loads(DURATIONS.read_text())


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("record_durations"):
        times = collections.defaultdict(list)
        for report in terminalreporter.stats.get("passed", ()):
            times[_function_of(report.nodeid)].append(report.duration)
        means = {name: round(sum(each) / len(each), 2) for name, each in times.items()}
        DURATIONS.write_text(json.dumps(_durations() | means, indent=0, sort_keys=True) + "\n")
