import pytest

from safe_modules.fixes import CATALOGUE
from safe_modules.repro._process import TIMEOUT_SECONDS, load_repro, run_here, run_repro
from safe_modules.testing import run_ranks


@pytest.mark.parametrize("fix", CATALOGUE, ids=lambda fix: fix.id)
def test_repro_passes_patched(device, fix):
    if device == "cuda":
        report = run_repro(fix.id, patched=True, device=device)
    else:  # A simulated device exists only in this process and its forks.
        load_repro(fix.id)
        (report,) = run_ranks(run_here, 1, fix.id, True, device, backend=None, timeout=TIMEOUT_SECONDS)
    assert report.verdict == "right", report.figure
