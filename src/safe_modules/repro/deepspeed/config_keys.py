"""`initialize` says that it will ignore a misspelled key."""

from safe_modules.repro import Outcome
from safe_modules.repro._branching import Towers
from safe_modules.repro._logs import Warnings
from safe_modules.repro._ranks import on_ranks
from safe_modules.repro._towers import Job, initialize


def _warnings(device: str) -> str:
    warnings = Warnings("DeepSpeed")
    initialize(Towers(), Job({"stage": 2}, [], config={"gradient_cliping": 1.0}))
    return warnings.text


def check(device: str) -> Outcome:
    is_named = "gradient_cliping" in on_ranks(_warnings, 1, device)[0]
    return Outcome(is_named, f"gradient_cliping is ignored {'with a warning' if is_named else 'silently'}")
