"""DDP with unused parameters as accelerate and Trainer set it up."""

import os
import tempfile

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from transformers import Trainer, TrainingArguments

from safe_modules.repro._ddp import Detector
from safe_modules.repro._ranks import random_tensor
from scenarios import fired, patched, stock

ROWS = [{"images": random_tensor(6, seed=n), "objects": float(n % 16 in (1, 6))} for n in range(32)]


class ByRow(Detector):
    def forward(self, images, objects):
        return {"loss": torch.stack([Detector.forward(self, *row) for row in zip(images, objects, strict=True)]).mean()}


def _accelerate(device):
    accelerator = Accelerator(cpu=device == "cpu", gradient_accumulation_steps=2)
    model = ByRow()
    loader = torch.utils.data.DataLoader(ROWS, batch_size=2 // accelerator.num_processes)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), weight_decay=1), loader)
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
    return model


def _trainer(device):
    class InOrder(Trainer):
        def _get_train_sampler(self, *args, **kwargs):
            return torch.utils.data.SequentialSampler(ROWS)

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=device == "cpu",
            num_train_epochs=1,
            per_device_train_batch_size=2 // dist.get_world_size(),
            gradient_accumulation_steps=2,
            learning_rate=0.01,
            weight_decay=1,
            ddp_find_unused_parameters=False,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = InOrder(ByRow(), arguments, train_dataset=ROWS)
        trainer.train()
    return trainer.model


def _weights(device, train):
    if dist.get_world_size() == 1:
        del os.environ["LOCAL_RANK"]
    torch.manual_seed(0)
    return torch.nn.utils.parameters_to_vector(train(device).parameters()).detach().cpu(), fired()


class TestDdpFrameworks:
    @pytest.mark.parametrize("train", [_accelerate, _trainer])
    def test_equals_one_process(self, device, train):
        expected, _ = stock(_weights, 1, device, train)[0]
        for weights, interventions in patched(_weights, 2, device, train):
            torch.testing.assert_close(weights, expected)
            assert interventions["torch.ddp-unused-parameters"] >= 4
