"""When both ranks read a stream, `gather_for_metrics` returns each of its rows once."""

from collections.abc import Iterator

from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import IterableDataset

from safe_modules.repro import Outcome
from safe_modules.repro._loaders import prepared
from safe_modules.repro._ranks import on_ranks


class Numbers(IterableDataset):
    def __init__(self, count: int) -> None:
        self.count = count

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.count))


def gathered(device: str, count: int, workers: int = 0, split_batches: bool = False) -> list[int]:
    config = DataLoaderConfiguration(dispatch_batches=False, split_batches=split_batches)
    accelerator = Accelerator(cpu=device == "cpu", dataloader_config=config)
    loader = prepared(accelerator, Numbers(count), num_workers=workers)
    return [row for batch in loader for row in accelerator.gather_for_metrics(batch).tolist()]


def check(device: str) -> Outcome:
    rows = on_ranks(gathered, 2, device, 5)[0]
    return Outcome(rows == list(range(5)), f"a stream of 5 rows gives {rows}")
