"""A parameter that is unfrozen after `initialize` is either trained, or named in a warning."""

from safe_modules.repro import Outcome
from safe_modules.repro._branching import Towers
from safe_modules.repro._logs import Warnings
from safe_modules.repro._ranks import on_ranks
from safe_modules.repro._towers import Job, initialize, run


def _train(device: str) -> tuple[bool, bool]:
    job, model = Job({"stage": 2}, [("abc", "abc")] * 2), Towers()
    weight = model.stem.weight.requires_grad_(False)
    engine, warnings = initialize(model, job), Warnings("DeepSpeed")
    before = weight.requires_grad_().detach().clone()
    run(engine, job)
    return not weight.equal(before), "stem.weight" in warnings.text


def check(device: str) -> Outcome:
    is_trained, is_named = on_ranks(_train, 2, device)[0]
    return Outcome(is_trained or is_named, f"trained: {is_trained}, named in a warning: {is_named}")
