"""Each repro, stock and with its fix alone. They are forked from this process, which spares them the imports."""

import importlib.metadata

import pytest

from safe_modules.fixes import CATALOGUE
from safe_modules.repro._process import load_repro, run_forked
from scenarios import require_nvme

NOT_AFFECTED = {
    "4.55.2": {"accelerate.fsdp-rank-files", "peft.fsdp-adapter-load", "transformers.tp-unit-heads"},
    "5.27.1": {
        "accelerate.fsdp2-full-load",
        "deepspeed.zero-frozen-recompute",
        "deepspeed.zero-gather-handles",
        "deepspeed.zero-linear-dim",
        "deepspeed.zero-offload-accumulation",
        "deepspeed.zero-stale-gradient",
        "peft.tp-lora",
        "transformers.tp-lost-bias",
        "transformers.tp-tied-embeddings",
        "transformers.tp-uneven-width",
    },
}


@pytest.mark.parametrize("fix_id", [fix.id for fix in CATALOGUE])
def test_fails_on_stock_and_passes_patched(fix_id):
    if ".nvme-" in fix_id:
        require_nvme("cpu")
    load_repro(fix_id)
    is_affected = fix_id not in NOT_AFFECTED[importlib.metadata.version("transformers")]
    stock, patched = (run_forked(fix_id, patched) for patched in (False, True))
    assert (stock.verdict, patched.verdict) == ("fault" if is_affected else "right", "right"), (stock, patched)
