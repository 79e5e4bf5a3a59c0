"""The pytest plugin of `make test-gpu`: runs what has no result yet, until the time is up, and records each result."""

import collections
import json
import os
import time
from pathlib import Path

import pytest

from gpu.worth import in_order

OUT_OF_TIME = "out of time"


def read(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def write(path, record):
    """After each test, and whole or not at all, since the machine may be taken away at any time."""
    counts = collections.Counter(result["outcome"] for result in record["tests"].values())
    tests = record.pop("tests")
    record |= {"summary": dict(sorted(counts.items())), "tests": tests}
    Path(f"{path}.new").write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    os.replace(f"{path}.new", path)


def pytest_addoption(parser):
    parser.addoption("--results", metavar="FILE")
    parser.addoption("--deadline", type=float, help="start no test after this time, in seconds since the epoch")


def pytest_configure(config):
    config.pluginmanager.register(_Sitting(config))


class _Sitting:
    def __init__(self, config):
        self._path, self._deadline = config.getoption("results"), config.getoption("deadline")
        self._record, self._is_a_worker = read(self._path), hasattr(config, "workerinput")

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config, items):
        done = {name for name, result in self._record["tests"].items() if result["outcome"] != "not run"}
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in done])
        items[:] = [item for item in in_order(items) if item.nodeid not in done]

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids):
        self._record["tests"] = self._record["tests"] | {name: {"outcome": "not run"} for name in ids}
        write(self._path, self._record)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self):
        if time.time() > self._deadline:
            pytest.skip(OUT_OF_TIME)

    def pytest_collectreport(self, report):
        self.pytest_runtest_logreport(report)

    def pytest_runtest_logreport(self, report):
        if self._is_a_worker or (report.passed and report.when != "call"):
            return
        detail = report.longrepr[2].removeprefix("Skipped: ") if report.skipped else report.longreprtext[-4000:]
        if detail != OUT_OF_TIME:
            result = {"outcome": report.outcome, "seconds": round(getattr(report, "duration", 0), 1), "detail": detail}
            self._record["tests"][report.nodeid] = {key: value for key, value in result.items() if value}
            write(self._path, self._record)
