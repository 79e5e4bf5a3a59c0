"""DDP with unused parameters as accelerate, Trainer and Lightning set it up."""

import os
import tempfile

import lightning
import peft
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from transformers import Trainer, TrainingArguments

from safe_modules.fixes._repro.ranks import random_tensor
from safe_modules.fixes.ddp.repro import transformers as ddp_repros
from safe_modules.fixes.ddp.repro.torch import Detector
from safe_modules.testing import RankFailure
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


def _with_lora(model):
    model.enable_input_require_grads()
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))


def _with_trained_head(model):
    """Nothing that trains is checkpointed, so DDP's search is right."""
    model.model.requires_grad_(False)
    return ddp_repros.Wrapped(model)


class Lit(lightning.LightningModule):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.kind, self.detector, self.automatic_optimization = kind, ByRow(), kind == "automatic"

    def configure_optimizers(self):
        stem, head = [self.detector.backbone, self.detector.denoising], [self.detector.head]
        groups = [stem, head] if self.kind == "two optimizers" else [stem + head]
        return [torch.optim.SGD(torch.nn.ModuleList(group).parameters(), 0.1, weight_decay=1) for group in groups]

    def training_step(self, batch, _):
        batch["objects"] += self.kind == "healthy"
        if self.automatic_optimization:
            return self.detector(**batch)["loss"]
        for optimizer in self.optimizers() if self.kind == "two optimizers" else [self.optimizers()]:
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(self.detector(**batch)["loss"])
                optimizer.step()


def _lightning(device, kind):
    model, ranks = Lit(kind), dist.get_world_size()
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    # A rank is a node here, so that the ranks can share a device.
    os.environ.update(GROUP_RANK=str(dist.get_rank()), LOCAL_RANK="0")
    trainer = lightning.Trainer(
        accelerator=device, devices=1, num_nodes=ranks, strategy="ddp" if ranks > 1 else "auto", max_epochs=1, **quiet
    )
    in_order = torch.utils.data.DistributedSampler(range(24), shuffle=False)
    trainer.fit(model, torch.utils.data.DataLoader(ROWS, 6 // ranks, sampler=in_order))
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu(), fired()


class TestDdpFrameworks:
    @pytest.mark.parametrize("kind", ["automatic", "manual", "two optimizers"])
    def test_lightning_equals_one_process(self, device, kind):
        expected, _ = stock(_lightning, 1, device, kind)[0]
        for weights, interventions in patched(_lightning, 3, device, kind):
            torch.testing.assert_close(weights, expected)
            assert "torch.ddp-unused-parameters" in interventions

    def test_lightning_keeps_its_bits_when_every_parameter_is_used(self, device):
        (weights, interventions), (expected, _) = (run(_lightning, 3, device, "healthy")[0] for run in (patched, stock))
        assert weights.equal(expected) and not interventions

    def test_lora_under_reentrant_checkpointing(self, device):
        expected, _ = stock(ddp_repros.train, 1, device, _with_lora, True, None)[0]
        for weights, _ in patched(ddp_repros.train, 2, device, _with_lora, True, None):
            torch.testing.assert_close(weights, expected)

    @pytest.mark.parametrize(("wrap", "reentrant"), [(_with_lora, False), (_with_trained_head, True)])
    def test_trainers_search_stays_on_where_it_works(self, device, wrap, reentrant):
        got, expected = (run(ddp_repros.train, 3, device, wrap, reentrant, None)[0] for run in (patched, stock))
        assert got[0].equal(expected[0]) and got[1] is True

    def test_a_search_that_the_script_asked_for_stays_on(self, device):
        with pytest.raises(RankFailure, match="ready only once"):
            patched(ddp_repros.train, 2, device, _with_lora, True, True)

    @pytest.mark.parametrize("train", [_accelerate, _trainer])
    def test_equals_one_process(self, device, train):
        expected, _ = stock(_weights, 1, device, train)[0]
        for weights, interventions in patched(_weights, 2, device, train):
            torch.testing.assert_close(weights, expected)
            assert interventions["torch.ddp-unused-parameters"] >= 4
