"""Each diff in patches/, on a copy of the release that it names."""

import os
import random

import pytest

from diff_scenarios import DIFFERENCES, SCENARIOS
from safe_modules.fixes import CATALOGUE
from safe_modules.repro import load_repro, run_forked
from scenarios import require_nvme
from scenarios.launcher import Launcher
from staging import checks, pages
from staging.diff import Diff, all_diffs
from staging.release import installed_release
from sweep import runs

CURRENT, NEWEST = runs.named("current"), runs.named("newest")
IDS = [diff.id for diff in all_diffs()]
FOR_THIS_STACK = [diff.id for diff in all_diffs() if diff.release == installed_release(diff.library)]
NEWER_THAN_PINNED = sorted(
    {
        diff.library
        for diff in all_diffs()
        if diff.release != installed_release(diff.library) == NEWEST.releases[diff.library]
    }
)
COMPARISON = "Compared with the runtime fix in safe_modules"


def pytest_generate_tests(metafunc):
    if metafunc.function is test_its_reproduction_prints_what_it_says:
        few = [fix_id for fix_id in random.Random(0).sample(IDS, 3) if fix_id in FOR_THIS_STACK]
        metafunc.parametrize("fix_id", FOR_THIS_STACK if metafunc.config.getoption("exhaustive") else few)


@pytest.fixture
def diff(fix_id):
    if ".nvme-" in fix_id:
        require_nvme("cpu")
    return Diff(fix_id)


@pytest.mark.parametrize("fix", CATALOGUE, ids=lambda fix: fix.id)
def test_a_live_fault_has_a_diff_or_a_report(fix):
    is_live = fix.id not in NEWEST.spared()
    assert (fix.id in IDS) + (fix in pages.REPORTED) == is_live
    assert (fix.id in IDS) != pages.NO_DIFF.has_option(fix.id, "why")


@pytest.mark.parametrize("fix_id", IDS)
def test_its_message_is_a_pull_request(fix_id):
    diff = Diff(fix_id)
    checks.check_text(diff)
    assert diff.release == CURRENT.releases[diff.library]


@pytest.mark.parametrize("fix_id", IDS)
def test_it_has_scenarios_and_says_where_it_differs(fix_id):
    assert SCENARIOS[fix_id]
    comparison = " ".join(Diff(fix_id).message.partition(COMPARISON)[2].split())
    assert all(each.words in comparison for each in DIFFERENCES if each.fix_id == fix_id)


@pytest.mark.slow
@pytest.mark.parametrize("fix_id", FOR_THIS_STACK)
def test_its_tests_fail_without_it_and_pass_with_it_and_it_is_formatted(diff):
    checks.check_code(diff)


@pytest.mark.slow
@pytest.mark.parametrize("library", NEWER_THAN_PINNED)
def test_the_diffs_apply_together_to_the_newest_release(library):
    with checks.scratch_copy(library) as copy:
        for each in (each for each in all_diffs() if each.library == library):
            copy.apply(each)
            copy.apply(each, "--check", "--reverse")


@pytest.mark.slow
def test_its_reproduction_prints_what_it_says(diff):
    assert checks.with_measured_output(diff) == diff.message


def _verdicts(fix_id):
    del os.environ["SAFE_MODULES_DISABLE"]
    load_repro(fix_id)
    return [run_forked(fix_id, patched) for patched in (False, True)]


@pytest.mark.on_diffs
@pytest.mark.parametrize("fix_id", FOR_THIS_STACK)
def test_the_repro_passes_with_the_runtime_fix_off_and_on(diff):
    """The latter rehearses the release that merges it."""
    reports = Launcher.current.call(_verdicts, diff.id)
    assert [report.verdict for report in reports] == ["right", "right"], reports
