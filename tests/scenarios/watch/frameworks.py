"""The watchers inside other people's loops, and under torch.compile."""

import math

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch._dynamo.testing import CompileCounter
from transformers import LlamaConfig, LlamaForCausalLM, TrainerCallback

from safe_modules.fixes._repro.trainer import SIZES, quiet_trainer, token_data
from scenarios import stock
from scenarios.watch.jobs import Job, Model, finding_of, quietly

STEPS = 40


def _spoil(fault, step, parameter):
    """Before step 7, on rank 1."""
    if (step, dist.get_rank()) == (7, 1):
        parameter.data += {"nan": math.nan, "drift": 0.01, None: 0}[fault]


def _accelerate(device, folder, fault):
    accelerator, net = Accelerator(cpu=device == "cpu", gradient_accumulation_steps=2), Model()
    model, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), lr=0.01))
    for batch in range(2 * STEPS):
        _spoil(fault, batch / 2 + 1, net.head.bias)
        with accelerator.accumulate(model):
            accelerator.backward(model(torch.ones(2, 8, device=accelerator.device)))
            optimizer.step()
            optimizer.zero_grad()


def _trainer(device, folder, fault):
    class Spoiler(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            _spoil(fault, state.global_step + 1, model.lm_head.weight)

    torch.manual_seed(0)
    model, settings = LlamaForCausalLM(LlamaConfig(**SIZES)), {"max_steps": STEPS, "save_strategy": "no"}
    quiet_trainer(device, folder, model, token_data(), extras={"callbacks": [Spoiler()]}, **settings).train()


def _lightning(device, folder, fault):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Model()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

        def training_step(self, batch, index):
            _spoil(fault, index + 1, self.net.head.bias)
            return self.net(batch)

    options = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False, "max_epochs": 1}
    place = {"devices": 2} if device == "cpu" else {"devices": 1, "num_nodes": 2}
    trainer = lightning.Trainer(accelerator=device, strategy="ddp", enable_model_summary=False, **place, **options)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(2 * STEPS, 8)))


def _compiled(device, folder, fault, what="model"):
    job, backend = Job(device), CompileCounter()

    def step(x):
        job.model(x).backward()
        job.optimizer.step()
        job.optimizer.zero_grad()

    if what == "model":
        job.model = torch.compile(job.model, backend=backend)
    else:
        step = torch.compile(step, backend=backend)
    for number in range(1, STEPS + 1):
        _spoil(fault, number, job.net.head.bias)
        step(job.batch(number))
    return backend.frame_count, backend.op_count, job.net.head.weight.tolist()


def _compiled_step(device, folder, fault):
    return _compiled(device, folder, fault, "step")


LOOPS = [_accelerate, _trainer, _lightning, _compiled, _compiled_step]


@pytest.fixture(autouse=True)
def _imports(request):
    if "lightning" in request.node.name:
        pytest.importorskip("lightning")


class TestWatchedLoops:
    @pytest.mark.parametrize("loop", LOOPS)
    def test_a_nan_is_traced_to_its_step_and_rank(self, device, tmp_path, loop):
        finding = finding_of(loop, 2, device, tmp_path, tmp_path / "out", "nan")
        assert (finding["id"], finding["step"], finding["ranks"]) == ("torch.non-finite-weights", 7, [1])

    @pytest.mark.parametrize("loop", LOOPS)
    def test_a_parted_weight_is_named(self, device, tmp_path, loop):
        finding = finding_of(loop, 2, device, tmp_path, tmp_path / "out", "drift")
        assert finding["id"] == "torch.parted-replicas" and "head." in "".join(finding["parameters"])

    @pytest.mark.parametrize("loop", LOOPS[:3])
    def test_a_healthy_run_hears_nothing(self, device, tmp_path, loop):
        quietly(loop, 2, device, tmp_path, tmp_path / "out", None)

    @pytest.mark.parametrize("loop", LOOPS[3:])
    def test_the_same_graphs_are_compiled(self, device, tmp_path, loop):
        assert quietly(loop, 2, device, tmp_path, tmp_path, None) == stock(loop, 2, device, tmp_path, None)
