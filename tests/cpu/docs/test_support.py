"""What we claim of releases is what the runs in support/ show."""

import re

import pytest

from safe_modules.engine.upstream import release_numbers
from safe_modules.fixes import CATALOGUE, TESTED_RELEASES
from sweep import runs, tables


def test_the_page_and_the_package_are_written_from_the_runs():
    for path, text in tables.files().items():
        assert path.read_text(encoding="utf-8") == text, "run make docs"


@pytest.mark.parametrize("run", runs.recorded(), ids=lambda run: run.name)
def test_a_run_has_every_fix_of_its_libraries_and_no_problem(run):
    wanted = {fix.id for fix in CATALOGUE if fix.library in run.libraries and not fix.fault.startswith("nvme-")}
    assert wanted <= run.outcomes.keys(), "run make sweep ARGS='--only ID'"
    assert not {fix_id: run.reasons[fix_id] for fix_id, outcome in run.outcomes.items() if outcome in runs.PROBLEMS}


@pytest.mark.parametrize("stack", ["oldest", "current", "newest"])
def test_each_stack_has_been_swept_as_it_is_pinned(stack):
    text, releases = (runs.ROOT / f"constraints/{stack}.txt").read_text(), runs.named(stack).releases
    pins = dict(re.findall(r"(\S+)==(\S+)", text))
    assert all(releases[name] == pins[name] for name in runs.LIBRARIES)
    assert releases["python"].startswith(re.search(r"# Python (\S+)", text)[1])


def test_no_minor_release_of_torch_is_left_out():
    minors = {release_numbers(release)[1] for release in TESTED_RELEASES["torch"]}
    assert minors == set(range(7, max(minors) + 1))


def test_affected_releases_are_only_those_that_were_judged():
    fix = CATALOGUE[0]
    found = {"1.10.0": runs.FIXED, "1.9.0": runs.FIXED, "1.11.0": runs.NOT_JUDGED, "1.12.0": runs.NOT_NEEDED}
    swept = [runs.Run("", releases={fix.library: name}, outcomes={fix.id: each}) for name, each in found.items()]
    assert tables.affected(fix, swept) == f"{fix.library} 1.9.0 to 1.10.0 (2 run); not 1.12.0"
