"""Internal. The catalogue: one file per fault, with its record and its wrappers.

`patch_all()` imports every one of them, so they import torch and our own logic only inside their wrappers.
"""

from safe_modules.fixes.accelerate import fsdp_optimizer_resume, output_cast
from safe_modules.fixes.deepspeed import zero_frozen_recompute, zero_linear_dim, zero_linear_replacement

CATALOGUE = (
    fsdp_optimizer_resume.FIX,
    output_cast.FIX,
    zero_frozen_recompute.FIX,
    zero_linear_dim.FIX,
    zero_linear_replacement.FIX,
)

# The releases in `constraints/`. Any other is labelled "untested", and patched all the same.
TESTED_RELEASES = {
    "accelerate": ("1.7.0", "1.16.0"),
    "deepspeed": ("0.17.2", "0.20.3"),
    "peft": ("0.16.0", "0.22.0"),
    "torch": ("2.13.0",),
    "transformers": ("4.55.2", "5.27.1"),
}
