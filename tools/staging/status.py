"""How each diff fares on the releases that are installed."""

from staging.checks import scratch_copy
from staging.diff import Mistake
from staging.running import run_tests, shows_the_fault


def _succeeds(apply, *arguments):
    try:
        apply(*arguments)
    except Mistake:
        return False
    return True


def verdict(diff):
    with scratch_copy(diff.library) as copy:
        return verdict_in(copy, diff)


def verdict_in(copy, diff):
    if _succeeds(copy.apply, diff, "--check", "--reverse"):
        return "needless: the release contains it"
    if not _succeeds(copy.apply_tests, diff):
        return "conflicts, in its tests"
    before, _ = run_tests(copy, diff)
    if before == {"passed"}:
        return "needless: its tests pass without it"
    if not _succeeds(copy.apply_change, diff):
        return "conflicts"
    if shows_the_fault(before) and run_tests(copy, diff)[0] == {"passed"}:
        return "applies"
    return "applies, but its tests do not pass"
