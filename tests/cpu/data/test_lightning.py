"""The order of the data after Lightning resumes. The loader runs on the CPU whatever the device."""

import importlib

import pytest
import torch
import torch._dynamo  # Each rank would import it anew.
from torch.utils.data import DataLoader, DistributedSampler

from scenarios import fired, patched, stock

pytestmark = pytest.mark.slow

ROWS = range(16)


class Resuming(DistributedSampler):
    """Its first pass leaves out what an earlier run has read."""

    skipped = 2

    def __iter__(self):
        skipped, self.skipped = self.skipped, 0
        return iter(list(super().__iter__())[skipped:])


class Counting(DistributedSampler):
    def __iter__(self):
        indices = super().__iter__()
        self.epoch += 1
        return indices


def _fit(
    device,
    folder,
    checkpoint,
    package="lightning.pytorch",
    by_hand=False,
    shuffle=True,
    kind=DistributedSampler,
    **options,
):
    lightning = importlib.import_module(package)
    rows = {}

    class Reader(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

        def train_dataloader(self):
            sampler = kind(ROWS, shuffle=shuffle)
            sampler.set_epoch(self.trainer.fit_loop.epoch_progress.current.processed * by_hand)
            return DataLoader(ROWS, sampler=sampler, **{"batch_size": 2} | options)

        def training_step(self, batch, _):
            rows.setdefault(self.current_epoch, []).append(torch.as_tensor(batch).tolist())
            return self.weight * torch.as_tensor(batch).sum()

    savers = [
        lightning.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
        lightning.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=2),
    ]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=4, callbacks=savers, **quiet)
    torch.manual_seed(0)
    trainer.fit(Reader(), ckpt_path=checkpoint and folder / checkpoint)
    return rows, torch.rand(()).item(), set(fired())


def run(launch, folder, checkpoint, options):
    importlib.import_module(options.get("package", "lightning.pytorch"))
    return launch(lambda device: _fit(device, folder, checkpoint, **options), 2, "cpu")


@pytest.mark.parametrize(
    ("checkpoint", "options"),
    [
        ("epoch=1.ckpt", {"num_workers": 1}),
        ("epoch=1.ckpt", {"num_workers": 2, "persistent_workers": True, "package": "pytorch_lightning"}),
        ("epoch=1.ckpt", {"batch_size": None}),
        ("step=8.ckpt", {"num_workers": 1}),
    ],
    ids=["a worker", "persistent workers", "no batch sampler", "saved at the epoch's last step"],
)
def test_the_resumed_epochs_are_the_unbroken_runs(tmp_path, checkpoint, options):
    unbroken = run(stock, tmp_path, None, options)
    before, after = (run(launch, tmp_path, checkpoint, options) for launch in (stock, patched))
    for (expected, *_), (stock_rows, stock_draw, _), (rows, draw, acted) in zip(unbroken, before, after, strict=True):
        assert (rows[2], rows[3]) == (expected[2], expected[3]) != (stock_rows[2], stock_rows[3])
        assert draw == stock_draw and acted == {"lightning.resumed-epoch"}


def test_a_sampler_with_a_place_of_its_own_keeps_it_and_is_warned_of(tmp_path):
    options = {"num_workers": 1, "kind": Resuming}
    run(stock, tmp_path, None, {})
    (before, _), (after, _) = (run(launch, tmp_path, "epoch=1.ckpt", options) for launch in (stock, patched))
    assert after[:2] == before[:2] and len(after[0][2]) == 3 and after[2] == {"lightning.resumed-epoch"}


def test_a_resume_inside_an_epoch_is_the_same_with_workers_as_without(tmp_path):
    run(stock, tmp_path, None, {})
    with_workers, without = (
        run(patched, tmp_path, "step=6.ckpt", {"num_workers": 1}),
        run(stock, tmp_path, "step=6.ckpt", {}),
    )
    assert [each[0] for each in with_workers] == [each[0] for each in without]


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1, "by_hand": True}, {"num_workers": 1, "shuffle": False}], ids=str
)
def test_runs_that_were_right_are_unchanged(tmp_path, options):
    for checkpoint in (None, "epoch=1.ckpt"):
        assert run(patched, tmp_path, checkpoint, options) == run(stock, tmp_path, checkpoint, options)


def test_a_fresh_run_whose_sampler_counts_its_own_epochs_is_not_warned_of(tmp_path):
    options = {"num_workers": 1, "kind": Counting}
    assert run(patched, tmp_path, None, options) == run(stock, tmp_path, None, options)
