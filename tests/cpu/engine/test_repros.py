"""Each repro, stock and with its fix alone. They are forked from this process, which spares them the imports."""

import io

import pytest

from safe_modules.cli.log_search import search
from safe_modules.fixes import CATALOGUE
from safe_modules.repro import load_repro, run_forked
from scenarios import require_nvme
from sweep import runs

RUN = runs.on_the_installed_releases()

# These repros meet their fault in a silent form, catch its error themselves, or log it past pytest's capture.
NOT_IN_THE_LOG = {
    *("torch.fsdp-stale-weights", "torch.non-finite-weights", "torch.stalled-ranks", "torch.unit-order"),
    *("peft.zero-empty-adapter", "transformers.zero-empty-save"),
    "accelerate.fsdp2-full-load",
    "accelerate.torn-save-state",
    "deepspeed.nvme-stand-in",
    "torch.dcp-torn-overwrite",
    "torch.fsdp2-adafactor",
    "transformers.iterable-position",
    "accelerate.save-numbering",
    "deepspeed.nvme-buffers",
    "torch.dcp-fresh-optimizer",
    "torch.torn-file",
    "transformers.renamed-weights",
}
# These raise on some releases, and are silent on others.
SOMETIMES_SILENT = {"deepspeed.empty-group-schedule", "deepspeed.zero-discarded-batch", "peft.tp-lora"}


@pytest.mark.parametrize("fix", CATALOGUE, ids=lambda fix: fix.id)
def test_fails_on_stock_and_passes_patched(fix, capfdbinary, record_property):
    if fix.fault.startswith("nvme-"):
        require_nvme("cpu")
    load_repro(fix.id)
    stock = run_forked(fix.id, patched=False)
    log = io.BytesIO(capfdbinary.readouterr().err)
    patched = run_forked(fix.id, patched=True)
    record_property("verdicts", (fix.id, stock.verdict, patched.verdict))
    assert patched.verdict == "right", patched
    if RUN is not None:
        assert stock.verdict == ("right" if fix.id in RUN.spared() else "fault"), stock
    is_loud = ((fix.log_lines or fix.shared_lines) and fix.id not in SOMETIMES_SILENT) or stock.figure.startswith(
        "raises"
    )
    if stock.verdict == "fault" and is_loud and fix.id not in NOT_IN_THE_LOG:
        found = search(log, CATALOGUE)
        assert fix in [each.fix for each in found.symptoms or found.candidates], "explain does not know this error"
