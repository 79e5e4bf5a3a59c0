"""Internal. The catalogue: one file per fault, with its record and its wrappers.

`patch_all()` imports every one of them, so they import torch and our own logic only inside their wrappers.
"""

import importlib

from safe_modules.engine.fix import Fix

_FAULTS = {
    "accelerate": ["fsdp_optimizer_resume", "output_cast"],
    "deepspeed": ["zero_frozen_recompute", "zero_linear_dim", "zero_linear_replacement"],
    "peft": ["tp_lora"],
    "torch": [
        "clip_mixed_gradients",
        "ddp_static_graph_no_sync",
        "ddp_unused_parameters",
        "parallelize_heads",
        "parallelize_norm_gradients",
        "rowwise_uneven_width",
    ],
    "transformers": [
        "tp_head_split",
        "tp_lost_bias",
        "tp_norm_gradients",
        "tp_tied_embeddings",
        "tp_uneven_width",
        "tp_unit_heads",
    ],
}

CATALOGUE: tuple[Fix, ...] = tuple(
    importlib.import_module(f"{__name__}.{library}.{fault}").FIX for library in _FAULTS for fault in _FAULTS[library]
)

# The releases in `constraints/`. Any other is labelled "untested", and patched all the same.
TESTED_RELEASES = {
    "accelerate": ("1.7.0", "1.16.0"),
    "deepspeed": ("0.17.2", "0.20.3"),
    "peft": ("0.16.0", "0.22.0"),
    "torch": ("2.13.0",),
    "transformers": ("4.55.2", "5.27.1"),
}
