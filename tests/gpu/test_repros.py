import pytest

from safe_modules.fixes import CATALOGUE
from safe_modules.repro import load_repro, run_apart, run_forked


@pytest.mark.parametrize("fix", CATALOGUE, ids=lambda fix: fix.id)
def test_repro_passes_patched(device, fix):
    if device == "cuda":
        (report,) = run_apart([(fix.id, True)], device)
    else:  # A simulated device exists only in this process and its forks.
        load_repro(fix.id)
        report = run_forked(fix.id, True, device)
    assert report.verdict == "right", report.figure
