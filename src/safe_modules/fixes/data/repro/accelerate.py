from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import set_seed
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from safe_modules.fixes._repro import Outcome, Warnings
from safe_modules.fixes._repro.ranks import on_ranks


def prepared(accelerator: Accelerator, examples: Any, **options: Any) -> Any:
    return accelerator.prepare(DataLoader(examples, **{"batch_size": 2, **options}))


EPOCHS, STOPS = 3, (4, 6)


def batches(device: str, folder: str | None, start: int = 0, config: Mapping[str, Any] = {}, **options: Any) -> Any:
    """Four batches an epoch. A run from the start saves at each of `STOPS`."""
    accelerator = Accelerator(cpu=device == "cpu", dataloader_config=DataLoaderConfiguration(**config))
    torch.manual_seed(0)
    examples: Any = range(8 * accelerator.num_processes)
    loader = accelerator.prepare(DataLoader(examples, batch_size=2, shuffle=True, **options))
    weight = next(accelerator.prepare(torch.nn.Linear(1, 1)).parameters())
    if start:
        accelerator.load_state(f"{folder}/{start}")
    seen: list[Any] = []
    for _ in range(start // len(loader), EPOCHS):
        skip = (start + len(seen)) % len(loader)
        for batch in accelerator.skip_first_batches(loader, skip) if skip else loader:
            seen.append((batch.tolist(), torch.rand(1).item()))
            weight.data += 1
            if folder and not start and len(seen) in STOPS:
                accelerator.save_state(f"{folder}/{len(seen)}")
    return seen


def data_order(device: str) -> Outcome:
    """A loop that resumes inside an epoch, or between two, gets the batches of an unbroken one."""
    pairs: list[tuple[Any, Any]] = []
    with tempfile.TemporaryDirectory() as folder:
        unbroken = on_ranks(batches, 2, device, folder)
        for stop in STOPS:
            for whole, resumed in zip(unbroken, on_ranks(batches, 2, device, folder, stop), strict=True):
                pairs += zip(whole[stop:], resumed, strict=True)
    wrong = sum(a != b for a, b in pairs)
    return Outcome(not wrong, f"{wrong} of {len(pairs)} batches differ after resuming")


class Epochs(Dataset):
    """Each example is the epoch."""

    epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return 8

    def __getitem__(self, index: int) -> int:
        return self.epoch


def _epochs(device: str) -> list[int]:
    config = DataLoaderConfiguration(use_seedable_sampler=True)
    loader = prepared(Accelerator(cpu=device == "cpu", dataloader_config=config), Epochs(), shuffle=True)
    return [max(int(batch.max()) for batch in loader) for _ in range(3)]


def dataset_epoch(device: str) -> Outcome:
    """With the seedable sampler, a dataset is told each epoch on two ranks, as it is on one."""
    expected, got = (on_ranks(_epochs, world_size, device)[0] for world_size in (1, 2))
    return Outcome(got == expected, f"the dataset's epochs are {got}, and in one process {expected}")


EXAMPLES = 40


def epochs(device: str, device_specific: bool) -> list[list[int]]:
    accelerator = Accelerator(cpu=device == "cpu", dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True))
    set_seed(7, device_specific=device_specific)
    loader = prepared(accelerator, range(EXAMPLES), shuffle=True)
    return [torch.cat(list(loader)).tolist() for _ in range(2)]


def seedable_rank_seeds(device: str) -> Outcome:
    """Two ranks with a seed each together see every example, under the seedable sampler."""
    missed = max(EXAMPLES - len({*a, *b}) for a, b in zip(*on_ranks(epochs, 2, device, True), strict=True))
    return Outcome(not missed, f"an epoch misses {missed} of {EXAMPLES} examples")


SIXTEEN: Any = range(16)


def epoch(device: str, replicas: int) -> tuple[list[int], str]:
    accelerator, warnings = Accelerator(cpu=device == "cpu"), Warnings("accelerate")
    sampler: Any = DistributedSampler(SIXTEEN, replicas, accelerator.process_index % replicas)
    return torch.cat(list(prepared(accelerator, SIXTEEN, sampler=sampler))).tolist(), warnings.text


def sampler_sharded_twice(device: str) -> Outcome:
    """A prepared loader with a DistributedSampler shows every example, or a warning says that it does not."""
    (first, warnings), (second, _) = on_ranks(epoch, 2, device, 2)
    missed, is_named = len(SIXTEEN) - len({*first, *second}), "DistributedSampler" in warnings
    return Outcome(not missed or is_named, f"an epoch misses {missed} of 16 examples; warned: {is_named}")


def read(device: str, shares: int, dispatch: bool = True) -> tuple[list[int], str]:
    import datasets  # The other repros here do not need it.
    from datasets.distributed import split_dataset_by_node

    config, warnings = DataLoaderConfiguration(dispatch_batches=dispatch), Warnings("accelerate")
    stream = datasets.Dataset.from_dict({"id": range(16)}).to_iterable_dataset(num_shards=4)
    stream = split_dataset_by_node(stream, dist.get_rank() % shares, shares)
    loader = prepared(Accelerator(cpu=device == "cpu", dataloader_config=config), stream)
    return [row for batch in loader for row in batch["id"].tolist()], warnings.text


def stream_split_twice(device: str) -> Outcome:
    """A prepared stream that `split_dataset_by_node` has divided shows every example, or a warning names that call."""
    (first, warnings), (second, _) = on_ranks(read, 2, device, 2)
    seen, is_told = len({*first, *second}), "split_dataset_by_node" in warnings
    return Outcome(seen == 16 or is_told, f"{seen} of 16 examples are seen; warned: {is_told}")


WORDS = list("abcdefg")


def _gathered(device: str) -> list[Any]:
    accelerator = Accelerator(cpu=device == "cpu")
    return [accelerator.gather_for_metrics(batch) for batch in prepared(accelerator, [{"word": w} for w in WORDS])]


def gather_dict(device: str) -> Outcome:
    """`gather_for_metrics` on batches with strings in them gives what one process's loader holds."""
    batches = on_ranks(_gathered, 2, device)[0]
    words = [word for batch in batches for word in (batch["word"] if isinstance(batch, dict) else batch)]
    return Outcome(words == WORDS, f"gathered {' '.join(words)}")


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


def stream_padding(device: str) -> Outcome:
    """When both ranks read a stream, `gather_for_metrics` returns each of its rows once."""
    rows = on_ranks(gathered, 2, device, 5)[0]
    return Outcome(rows == list(range(5)), f"a stream of 5 rows gives {rows}")
