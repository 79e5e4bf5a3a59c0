"""Qwen3's gradients over two micro-batches, on an even split, equal those of one process."""

from safe_modules.repro import Outcome
from safe_modules.repro._tp_transformers import accumulated_gradients, compare_loaded


def check(device: str) -> Outcome:
    return compare_loaded(device, accumulated_gradients, family="qwen3")
