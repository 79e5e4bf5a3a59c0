"""A model with tied embeddings trains on an even split as one process does."""

from safe_modules.repro import Outcome
from safe_modules.repro._tp_transformers import accumulated_gradients, compare_loaded


def check(device: str) -> Outcome:
    return compare_loaded(device, accumulated_gradients, "mixed torch.Tensor and DTensor", tie_word_embeddings=True)
