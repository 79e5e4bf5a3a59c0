"""The commands that keep patches/, on a copy of that folder."""

import shutil

import pytest

from staging import checks, pages, round_trip, status
from staging import diff as diffs
from staging.diff import Diff, Mistake
from staging.release import Copy
from sweep import runs

pytestmark = pytest.mark.slow

ID, CHANGED = "accelerate.sampler-sharded-twice", "src/accelerate/data_loader.py"
needs_its_release = pytest.mark.skipif(
    runs.on_the_installed_releases() != runs.named("current"), reason="the diffs are for the current stack"
)


@pytest.fixture
def diff(tmp_path, monkeypatch):
    monkeypatch.setattr(diffs, "PATCHES", shutil.copytree(diffs.PATCHES, tmp_path / "patches"))
    monkeypatch.setattr(round_trip, "WORKING_COPIES", tmp_path / "upstream")
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "Contributor")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "contributor@example.com")
    return Diff(ID)


@pytest.fixture
def working_copy(diff):
    round_trip.checkout(ID)
    return Copy("accelerate", round_trip.WORKING_COPIES / ID)


def _edit(path, old, new):
    text = path.read_text(encoding="utf-8")
    assert old in text
    path.unlink()  # It may be a link to the installed file.
    path.write_text(text.replace(old, new), encoding="utf-8")


def test_the_readme_is_current():
    assert pages.README.read_text(encoding="utf-8") == pages.readme(), "run make docs"


def test_no_report_outlives_its_record():
    assert set(diffs.PATCHES.glob("*/*.md")) == set(map(pages.report_path, pages.REPORTED))


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("\nCause: ", "\nReason: ", 'starts with "Cause:"'),
        ("\nBug: none known", "\nBug: https://example.com/1", "a link from the record"),
        ("\nAfter:\n", "\nLater:\n", 'needs the line "After:"'),
        ("def test_", "def check_", "adds no test"),
        ("    import ", "    import safe_modules, ", "names safe_modules"),
    ],
)
def test_an_incomplete_pull_request_is_told_what_it_lacks(diff, old, new, complaint):
    _edit(diff.path, old, new)
    with pytest.raises(Mistake, match=complaint):
        checks.check_text(diff)


@needs_its_release
class TestRoundTrip:
    def test_a_second_commit_joins_the_first_and_all_else_stays(self, diff, working_copy):
        message, files = diff.message, diff.files
        _edit(working_copy.folder / CHANGED, "\ndef get_sampler(", "\n# Näher erklärt.\ndef get_sampler(")
        working_copy.git("commit", "--all", "--no-gpg-sign", "--message=Explain")
        assert "2 commits are now one" in round_trip.save(ID)
        assert (diff.message, diff.files) == (message, files)
        assert "# Näher erklärt.\n" in diff.added_text

    def test_edits_are_never_lost(self, diff, working_copy):
        before, edited = diff.path.read_bytes(), working_copy.folder / "notes.txt"
        edited.write_text("mine")
        with pytest.raises(Mistake, match="may hold your edits"):
            round_trip.checkout(ID)
        with pytest.raises(Mistake, match=r"notes\.txt\nCommit or drop"):
            round_trip.save(ID)
        assert (diff.path.read_bytes(), edited.read_text()) == (before, "mine")

    def test_saving_needs_a_checkout(self, diff):
        with pytest.raises(Mistake, match="make patch-checkout"):
            round_trip.save(ID)


@needs_its_release
class TestStatus:
    @pytest.fixture
    def release(self):
        with checks.scratch_copy("accelerate") as copy:
            yield copy

    def test_applies(self, diff, release):
        assert status.verdict_in(release, diff) == "applies"

    def test_merged(self, diff, release):
        release.apply(diff)
        assert status.verdict_in(release, diff) == "needless: the release contains it"

    def test_repaired_in_another_way(self, diff, release):
        release.apply_change(diff)
        assert status.verdict_in(release, diff) == "needless: its tests pass without it"

    def test_conflicts(self, diff, release):
        _edit(release.folder / CHANGED, "sampler = get_sampler(dataloader)", "sampler = dataloader.sampler")
        assert status.verdict_in(release, diff) == "conflicts"
