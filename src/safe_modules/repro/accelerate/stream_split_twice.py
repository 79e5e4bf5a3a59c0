"""A prepared stream that `split_dataset_by_node` has divided shows every example, or a warning names that call."""

import datasets
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from datasets.distributed import split_dataset_by_node

from safe_modules.repro import Outcome
from safe_modules.repro._loaders import prepared
from safe_modules.repro._logs import Warnings
from safe_modules.repro._ranks import on_ranks


def read(device: str, shares: int, dispatch: bool = True) -> tuple[list[int], str]:
    config, warnings = DataLoaderConfiguration(dispatch_batches=dispatch), Warnings("accelerate")
    stream = datasets.Dataset.from_dict({"id": range(16)}).to_iterable_dataset(num_shards=4)
    stream = split_dataset_by_node(stream, dist.get_rank() % shares, shares)
    loader = prepared(Accelerator(cpu=device == "cpu", dataloader_config=config), stream)
    return [row for batch in loader for row in batch["id"].tolist()], warnings.text


def check(device: str) -> Outcome:
    (first, warnings), (second, _) = on_ranks(read, 2, device, 2)
    seen, is_told = len({*first, *second}), "split_dataset_by_node" in warnings
    return Outcome(seen == 16 or is_told, f"{seen} of 16 examples are seen; warned: {is_told}")
