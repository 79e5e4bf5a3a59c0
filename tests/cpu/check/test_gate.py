"""`--require`, `--ignore` and `--only`."""

import dataclasses
import shutil

import pytest

from check.forked import check
from safe_modules._check.judges import not_checked, note, verified, wrong
from safe_modules._check.supervisor import Supervisor
from safe_modules.cli.gate import Gate
from scenarios.check.programs import PROGRAMS

FINDINGS = {
    "replicas": verified("equal"),
    "data": note("the same order", "Why.", "Cure."),
    "gradients": not_checked("too large"),
    "resume": dataclasses.replace(wrong("other batches", "Why.", "Cure."), kinds=("resume.batches", "resume.random")),
}


@pytest.mark.parametrize(
    ("required", "ignored", "failures"),
    [
        ((), (), ["resume"]),
        ((), ("resume",), []),
        ((), ("resume.random",), ["resume"]),
        (("resume", "replicas"), ("resume.random", "resume.batches"), []),
        (("data", "gradients"), ("resume",), ["data", "gradients"]),
        (("patching",), ("resume",), ["patching"]),
    ],
)
def test_what_fails_a_pipeline(required, ignored, failures):
    assert Gate(required=required, ignored=ignored).failures(FINDINGS, None) == failures


@pytest.fixture
def script(tmp_path):
    return shutil.copy(PROGRAMS / "resumes.py", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "kinds"),
    [
        ("forgets_the_weights", ("resume.weights",)),
        ("forgets_the_epoch", ("resume.batches",)),
        ("forgets_the_random_state", ("resume.random",)),
        ("forgets_the_schedule_and_the_random_state", ("resume.rate", "resume.random")),
    ],
)
def test_a_resume_names_all_that_it_loses(script, program, kinds):
    report = check(script, program, "cpu", only=["resume"])
    assert list(report.as_it_is) == ["resume"] and report.as_it_is["resume"].kinds == kinds


@pytest.mark.slow
@pytest.mark.parametrize(
    ("only", "runs", "replays"),
    [(["replicas", "hang"], 1, False), (["updates"], 1, True), (["resume"], 2, False), (["patching"], 2, False)],
)
def test_only_makes_no_run_that_it_does_not_need(script, monkeypatch, only, runs, replays):
    made, run, shown = [], Supervisor.run, []
    monkeypatch.setattr(Supervisor, "run", lambda *args, **kwargs: made.append(None) or run(*args, **kwargs))
    report = check(script, "resumes_in_place", "cpu", only=only, show=shown.append)
    assert len(made) == runs and any("replaying" in each for each in shown) is replays
    assert {name: each.verdict for name, each in report.as_it_is.items()} == dict.fromkeys(
        {*only} - {"patching"}, "verified"
    )
