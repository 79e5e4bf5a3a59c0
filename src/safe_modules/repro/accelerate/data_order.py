"""A loop that resumes inside an epoch, or between two, gets the batches of an unbroken one."""

import tempfile
from collections.abc import Mapping
from typing import Any

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader

from safe_modules.repro import Outcome
from safe_modules.repro._ranks import on_ranks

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


def check(device: str) -> Outcome:
    pairs: list[tuple[Any, Any]] = []
    with tempfile.TemporaryDirectory() as folder:
        unbroken = on_ranks(batches, 2, device, folder)
        for stop in STOPS:
            for whole, resumed in zip(unbroken, on_ranks(batches, 2, device, folder, stop), strict=True):
                pairs += zip(whole[stop:], resumed, strict=True)
    wrong = sum(a != b for a, b in pairs)
    return Outcome(not wrong, f"{wrong} of {len(pairs)} batches differ after resuming")
