"""With the seedable sampler, a dataset is told each epoch on two ranks, as it is on one."""

from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import Dataset

from safe_modules.repro import Outcome
from safe_modules.repro._loaders import prepared
from safe_modules.repro._ranks import on_ranks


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


def check(device: str) -> Outcome:
    expected, got = (on_ranks(_epochs, world_size, device)[0] for world_size in (1, 2))
    return Outcome(got == expected, f"the dataset's epochs are {got}, and in one process {expected}")
