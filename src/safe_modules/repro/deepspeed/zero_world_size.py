"""A ZeRO-3 checkpoint with a frozen layer, loaded at another world size, fails with an error that names the size."""

import tempfile

from safe_modules.repro import Outcome, fault_named
from safe_modules.repro._branching import Towers
from safe_modules.repro._ranks import on_ranks
from safe_modules.repro._towers import Job, initialize
from safe_modules.testing import RankFailure


def save_or_load(device: str, folder: str, load: bool) -> None:
    model = Towers()
    model.stem.requires_grad_(False)
    engine = initialize(model, Job({"stage": 3}, []))
    (engine.load_checkpoint if load else engine.save_checkpoint)(folder)


def check(device: str) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        on_ranks(save_or_load, 2, device, folder, False)
        try:
            on_ranks(save_or_load, 1, device, folder, True)
        except RankFailure as failure:
            if "world size" in failure.errors[0]:
                return Outcome(True, "the error names the world size")
            return fault_named("The size of tensor a", failure)
    return Outcome(False, "it was loaded with no error")
