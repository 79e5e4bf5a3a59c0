"""Under ZeRO-3, `load_checkpoint(load_module_only=True)` gives the model the weights that were saved."""

import tempfile

from safe_modules.repro import Outcome
from safe_modules.repro._branching import Towers
from safe_modules.repro._ranks import on_ranks
from safe_modules.repro._towers import Job, gathered_weights, initialize, run


def _gap(device: str, folder: str) -> float:
    job = Job({"stage": 3}, [("abc", "abc")] * 2)
    trained, fresh = initialize(Towers(), job), initialize(Towers(), job)
    saved = run(trained, job)
    trained.save_checkpoint(folder)
    fresh.load_checkpoint(folder, load_module_only=True)
    return float((gathered_weights(fresh.module) - saved).abs().max())


def check(device: str) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        gap = on_ranks(_gap, 2, device, folder)[0]
    return Outcome(gap == 0, f"weights differ from the saved ones by {gap:.1e}")
