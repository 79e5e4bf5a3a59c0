import os

import pytest

from safe_modules.fixes import CATALOGUE
from safe_modules.repro._process import TIMEOUT_SECONDS, load_repro, run_here, run_repro
from safe_modules.testing import run_ranks


def _outside_any_job(fix_id, device):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[name]
    return run_here(fix_id, patched=True, device=device)


@pytest.mark.parametrize("fix", CATALOGUE, ids=lambda fix: fix.id)
def test_repro_passes_patched(device, fix):
    if device == "cuda":
        report = run_repro(fix.id, patched=True, device=device)
    else:  # A simulated device exists only in this process and its forks.
        load_repro(fix.id)
        (report,) = run_ranks(_outside_any_job, 1, fix.id, device, backend=None, timeout=TIMEOUT_SECONDS)
    assert report.verdict == "right", report.figure
