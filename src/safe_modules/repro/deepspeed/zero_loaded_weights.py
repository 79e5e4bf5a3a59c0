"""Under ZeRO-2, weights that are loaded after `initialize` are trained from, like those that are loaded before."""

from torch import Tensor, nn

from safe_modules.repro import Outcome
from safe_modules.repro._branching import Towers
from safe_modules.repro._ranks import on_ranks
from safe_modules.repro._towers import Job, initialize, run


def _train(device: str, load_first: bool) -> Tensor:
    job, model, weights = Job({"stage": 2}, [("abc", "abc")] * 2), Towers(), nn.Linear(8, 8).state_dict()
    if load_first:
        model.stem.load_state_dict(weights)
    engine = initialize(model, job)
    if not load_first:
        model.stem.load_state_dict(weights)
    return run(engine, job)


def check(device: str) -> Outcome:
    gap = float((on_ranks(_train, 2, device, False)[0] - on_ranks(_train, 2, device, True)[0]).abs().max())
    return Outcome(gap == 0, f"weights differ from those of a run that loads first by {gap:.1e}")
