import contextlib

import pytest

import safe_modules
from safe_modules.fixes import CATALOGUE
from safe_modules.fixes._repro.ranks import START_METHODS
from safe_modules.repro import load_repro, run_forked, run_here

for _fix in CATALOGUE:  # Now, so that the ranks' server imports them too.
    with contextlib.suppress(ImportError):
        load_repro(_fix.id)


@pytest.mark.parametrize("fix", CATALOGUE, ids=lambda fix: fix.id)
def test_repro_passes_patched(device, fix):
    load_repro(fix.id)
    if device in START_METHODS:  # Its ranks inherit nothing from this process, and are told which fixes to turn on.
        try:
            report = run_here(fix.id, True, device)
            entry = next(entry for entry in safe_modules.status() if entry.id == fix.id)
        finally:
            safe_modules.unpatch_all()
        assert entry.state != "incompatible", entry.detail
    else:  # A simulated device exists only in this process and its forks.
        report = run_forked(fix.id, True, device)
    assert report.verdict == "right", report.figure
