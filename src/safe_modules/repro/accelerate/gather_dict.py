"""`gather_for_metrics` on batches with strings in them gives what one process's loader holds."""

from typing import Any

from accelerate import Accelerator

from safe_modules.repro import Outcome
from safe_modules.repro._loaders import prepared
from safe_modules.repro._ranks import on_ranks

WORDS = list("abcdefg")


def _gathered(device: str) -> list[Any]:
    accelerator = Accelerator(cpu=device == "cpu")
    return [accelerator.gather_for_metrics(batch) for batch in prepared(accelerator, [{"word": w} for w in WORDS])]


def check(device: str) -> Outcome:
    batches = on_ranks(_gathered, 2, device)[0]
    words = [word for batch in batches for word in (batch["word"] if isinstance(batch, dict) else batch)]
    return Outcome(words == WORDS, f"gathered {' '.join(words)}")
