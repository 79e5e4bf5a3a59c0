from __future__ import annotations

import tempfile
from typing import Any

import lightning
import torch
import torch._dynamo  # Each rank would import it anew.
from torch.utils.data import DataLoader, DistributedSampler

from safe_modules.fixes._repro import Outcome
from safe_modules.fixes._repro.ranks import on_ranks


class Reader(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.rows: dict[int, list[int]] = {}

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def training_step(self, batch: torch.Tensor, _: int) -> torch.Tensor:
        self.rows.setdefault(self.current_epoch, []).extend(batch.tolist())
        return self.weight * batch.sum()


def _rows_of_the_last_epoch(device: str, folder: str, checkpoint: str | None) -> list[int]:
    rows: Any = range(16)
    model, saver = Reader(), lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    loader = DataLoader(rows, 2, sampler=DistributedSampler(rows, 2, 0), num_workers=1)
    quiet: dict[str, Any] = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=1, max_epochs=3, callbacks=[saver], **quiet)
    trainer.fit(model, loader, ckpt_path=checkpoint)
    return model.rows[2]


def resumed_epoch(device: str) -> Outcome:
    """A run that resumes after its second epoch reads the rows of the unbroken run's third."""
    with tempfile.TemporaryDirectory() as folder:
        (unbroken,) = on_ranks(_rows_of_the_last_epoch, 1, device, folder, None)
        (resumed,) = on_ranks(_rows_of_the_last_epoch, 1, device, folder, f"{folder}/epoch=1.ckpt")
    return Outcome(resumed == unbroken, f"it reads {resumed}, and the unbroken run {unbroken}")
