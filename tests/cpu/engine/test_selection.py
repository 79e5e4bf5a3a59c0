"""The share of the tests that `.ci/run` draws."""

from typing import NamedTuple

import selection
from collection import SUBJECTS


class Item(NamedTuple):
    nodeid: str

    def get_closest_marker(self, name):
        return f"/{name}/" in self.nodeid


ITEMS = [Item(f"tests/cpu/{subject}/test_a.py::test[{n}]") for subject in ("ddp", "tp", "zero") for n in range(20)]
DURATIONS = {"ddp/test_a.py::test": 1, "tp/test_a.py::test": 1, "zero/test_a.py::test": 10}


def seconds_of(items):
    return sum(DURATIONS[item.nodeid.removeprefix("tests/cpu/").partition("[")[0]] for item in items)


def test_it_fits_its_time_and_has_the_touched_subject():
    share = selection.share(ITEMS, 45, {"ddp"}, "a commit", DURATIONS)
    assert set(ITEMS[:20]) < share and 45 <= seconds_of(share) < 55
    assert share == selection.share(ITEMS[::-1], 45, {"ddp"}, "a commit", DURATIONS)


def test_nothing_is_left_out_for_good_even_if_one_subject_is_always_touched():
    shares = [selection.share(ITEMS, 60, {"zero"}, f"commit {n}", DURATIONS) for n in range(300)]
    assert set().union(*shares) == set(ITEMS)


def test_every_source_file_has_subjects_that_exist():
    for path in (selection.ROOT / "src").rglob("*.py"):
        subjects = selection.subjects_of([str(path.relative_to(selection.ROOT))])
        assert subjects and subjects <= set(SUBJECTS), path
    assert selection.subjects_of(["src/safe_modules/fixes/tp/heads.py", "tests/check/forked.py"]) == {"tp", "check"}
