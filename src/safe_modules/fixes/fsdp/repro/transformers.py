from __future__ import annotations

import functools

from transformers.optimization import Adafactor

from safe_modules.fixes._repro import Outcome, fault_if_raises, stands_on
from safe_modules.fixes.fsdp.repro.torch import FSDP2, steps_as_in_one_process


@stands_on(FSDP2)
@fault_if_raises("got mixed torch.Tensor and DTensor")
def fsdp2_adafactor(device: str) -> Outcome:
    """Adafactor's steps under FSDP2, with Trainer's settings, are those of one process."""
    return steps_as_in_one_process(device, functools.partial(Adafactor, scale_parameter=False, relative_step=False))
