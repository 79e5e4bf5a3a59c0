import pytest

from safe_modules.fixes import CATALOGUE
from safe_modules.repro._process import run_repro


@pytest.mark.parametrize("fix", CATALOGUE, ids=lambda fix: fix.id)
def test_repro_passes_patched(device, fix):
    report = run_repro(fix.id, patched=True, device=device)
    assert report.verdict == "right", report.figure
