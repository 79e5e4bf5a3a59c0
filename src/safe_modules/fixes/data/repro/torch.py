import warnings

from torch.utils.data import DataLoader, DistributedSampler

from safe_modules.fixes._repro import Outcome, Warnings
from safe_modules.fixes._repro.ranks import on_ranks


def _epochs(device: str) -> Outcome:
    examples, logged = range(16), Warnings()
    loader = DataLoader(examples, sampler=DistributedSampler(examples))  # type: ignore[arg-type, var-annotated]
    with warnings.catch_warnings(record=True) as raised:
        first, second = ([int(batch) for batch in loader] for _ in range(2))
    is_told = "set_epoch" in logged.text + str([each.message for each in raised])
    return Outcome(first != second or is_told, f"the same order twice: {first == second}, warned: {is_told}")


def sampler_epoch(device: str) -> Outcome:
    """Without `set_epoch`, a shuffling `DistributedSampler` gives the second epoch another order, or a warning."""
    return on_ranks(_epochs, 2, device)[0]
