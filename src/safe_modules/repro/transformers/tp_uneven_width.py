"""An MLP of odd width trains on two ranks as one process does."""

from safe_modules.repro import Outcome
from safe_modules.repro._tp_transformers import accumulated_gradients, compare_loaded


def check(device: str) -> Outcome:
    return compare_loaded(device, accumulated_gradients, "same reduction dim", intermediate_size=21)
