"""Faults on which the ranks agree, each beside a right job of its kind. No judge knows any of them by name."""

import argparse
import copy
import functools
import itertools
import sys

import deepspeed
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader
from tqdm import tqdm
from transformers.optimization import Adafactor

from check.programs import kit
from check.programs.frameworks import engine_for
from check.programs.kit import adam, batches, classifier, finds, healthy, rank, train
from check.programs.sharded import fsdp1, fsdp2

FACTORED = functools.partial(Adafactor, lr=0.01, scale_parameter=False, relative_step=False)


@healthy(updates="verified: 6 parameters as in one process", on_devices=True)
def fsdp1_with_its_own_clip_and_a_warm_up():
    optimizer = torch.optim.AdamW((model := fsdp1(classifier())).parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 2)
    for batch in batches(1):
        train(model, optimizer, [batch], before_step=lambda: model.clip_grad_norm_(0.05))
        schedule.step()


@healthy(updates="verified")
def adafactor_under_ddp():
    train(model := DDP(classifier()), FACTORED(model.parameters()), batches(1))


@finds(updates="wrong: that of the same optimizer in one process", gradients="verified", on_devices=True)
def adafactor_under_fsdp1():
    train(model := fsdp1(classifier()), FACTORED(model.parameters()), batches(1))


class Lamb(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        for weight in (each for group in self.param_groups for each in group["params"] if each.grad is not None):
            weight -= self.defaults["lr"] * weight.grad * weight.norm() / weight.grad.norm().clamp(min=1e-9)


def on_zero(optimizer_of, **config):
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    torch._dynamo.config.disable = True  # Muon's kernels would be compiled in every rank.
    model = nn.Sequential(*(each for size in (6, 32) for each in (nn.Linear(size, 32, bias=False), nn.Tanh())))
    config |= {"train_micro_batch_size_per_gpu": 64, "zero_allow_untested_optimizer": True}
    config["zero_optimization"] = {"stage": 2, "reduce_bucket_size": 10_000}
    engine = deepspeed.initialize(
        model=model, optimizer=optimizer_of(model), model_parameters=list(model.parameters()), config=config
    )[0]
    for features in torch.randn(3, 2, 64, 6)[:, rank()]:
        engine.backward(mse_loss(engine(features), features.repeat(1, 6)[:, :32]))
        engine.step()


@finds(updates="wrong: that of the same optimizer in one process", gradients="verified")
def a_scripts_own_lamb_under_zero():
    on_zero(lambda model: Lamb(model.parameters()))


MUON = {"type": "Muon", "params": {"lr": 0.02, "momentum": 0.9, "torch_adam": True}}


@finds(updates="wrong: that of the same optimizer", gradients="wrong", needs="muon")
def muon_is_clipped_under_zero():
    on_zero(lambda model: None, optimizer=MUON, gradient_clipping=1.0)


@finds(updates="verified", gradients="not checked: part of its update", needs="muon")
def muon_with_no_clip():
    on_zero(lambda model: None, optimizer=MUON, gradient_clipping=0.0)


@healthy(updates="verified", replicas="verified")
def clips_a_weight_outside_the_model_too():
    model, scale = DDP(classifier()), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD(parameters := [*model.parameters(), scale], 0.01)

    def clip():
        dist.all_reduce(scale.grad)
        nn.utils.clip_grad_norm_(parameters, 0.5)

    train(model, optimizer, before_step=clip, loss_of=lambda *pair: scale * cross_entropy(*pair))


class Langevin(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            weight -= 0.01 * (weight.grad + torch.randn_like(weight))


@healthy(updates="not checked: draws random numbers")
def an_optimizer_that_adds_noise_under_fsdp1():
    train(model := fsdp1(classifier()), Langevin(model.parameters(), {}), batches(1))


@finds(updates="verified")
def a_fused_step_that_the_scaler_skips():
    optimizer = torch.optim.AdamW((model := DDP(classifier())).parameters(), 0.01, fused=True)
    scaler = torch.amp.GradScaler("cpu")
    for step, (features, labels) in enumerate(batches(1)):
        scaler.scale(cross_entropy(model(features), labels) * (1e38 if step == 1 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def with_a_scaler(unscales):
    model = DDP(classifier())
    optimizer, scaler = adam(model), torch.amp.GradScaler("cpu")
    for features, labels in batches(1):
        scaler.scale(cross_entropy(model(features), labels)).backward()
        if unscales:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0 if unscales is not None else scaler.get_scale())
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@healthy(updates="verified: and so did the clip")
def unscales_and_clips():
    with_a_scaler(True)


@healthy(updates="verified")
def raises_the_limit_by_the_scale():
    with_a_scaler(None)


@finds(updates="wrong: 65536 times too large")
def clips_before_unscaling():
    with_a_scaler(False)


@finds(gradients="wrong: that of one process", cause="recomputed with other dropout")
def recomputation_draws_again():
    model = classifier(0.3)
    model = nn.Sequential(checkpoint_wrapper(model[:4], preserve_rng_state=False), model[4:])
    train(fsdp2(model), data=batches(1))


def with_an_average(wrap, reshards):
    model = classifier()
    average, model = wrap(copy.deepcopy(model).requires_grad_(False)), wrap(model)
    optimizer, pairs = adam(model), list(zip(average.parameters(), model.parameters(), strict=True))
    for batch in batches():
        with torch.no_grad():
            target = average(batch[0]).softmax(1) + batch[0][:, :3].softmax(1)
        if reshards:
            average.reshard()
        train(model, optimizer, [(batch[0], target / 2)])
        with torch.no_grad():
            for slow, fast in pairs:
                slow.lerp_(fast, 0.1)


@healthy(gradients="verified: 3 calls of an untrained model")
def an_average_that_is_resharded():
    with_an_average(lambda model: fsdp2(model[0], model), True)


@finds(gradients="wrong: though its first call matched", cured_by="torch.fsdp-stale-weights", on_devices=True)
def an_average_that_stays_gathered():
    with_an_average(fsdp1, False)


class Tempered(nn.Module):
    def forward(self, logits):
        return logits / getattr(kit, "temperature", 1)


@healthy(gradients="verified: 1 call of an untrained model")
def an_average_that_reads_a_global_of_another_module():
    def wrap(model):
        return fsdp2(model[0], model if model[0].weight.requires_grad else model.append(Tempered()))

    register_optimizer_step_post_hook(lambda *_: setattr(kit, "temperature", 0.5))
    with_an_average(wrap, True)


@healthy(replicas="note: differs between ranks 0 and 1", gradients="verified")
def noise_that_is_taken_out_after_the_step():
    optimizer, noise = adam(model := DDP(classifier())), torch.Generator().manual_seed(rank())
    bias = model.module[0].bias.data
    for batch in batches(1):
        bias += (own := torch.randn(bias.shape, generator=noise) / 100)
        train(model, optimizer, [batch])
        bias -= own


def in_a_pipeline(calls_in_a_step):
    torch.manual_seed(0)  # The stages begin alike.
    part = nn.Sequential(nn.Linear(6, 6), nn.Tanh())
    schedule = pipelining.ScheduleGPipe(pipelining.PipelineStage(part, rank(), 2, kit.here()), 2, mse_loss)
    optimizer = adam(part)
    for number, (features, _) in enumerate(DataLoader(kit.examples(32), 4), 1):
        schedule.step(target=features) if rank() else schedule.step(features)
        if number % calls_in_a_step == 0:
            optimizer.step()
            optimizer.zero_grad()


@healthy(data="not checked: one rank feeds", replicas="not checked", updates="verified")
def a_pipeline():
    in_a_pipeline(1)


@finds(gradients="wrong: that of one process", cause="schedule", cured_by="torch.pipeline-accumulation")
def a_pipeline_that_accumulates():
    in_a_pipeline(2)


@finds(gradients="not checked: with no backward()", hang="verified", needs="interleaved schedules")
def a_zero_bubble_pipeline():
    parts = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(2))
    stages = [pipelining.PipelineStage(each, rank() + 2 * n, 4, kit.here()) for n, each in enumerate(parts)]
    schedule, optimizer = pipelining.ScheduleInterleavedZeroBubble(stages, 2, mse_loss), adam(parts)
    for features, _ in DataLoader(kit.examples(32), 4):
        schedule.step(target=features) if rank() else schedule.step(features)
        optimizer.step()
        optimizer.zero_grad()


@finds(gradients="not checked: with no backward()", replicas="verified")
def sets_its_own_gradients():
    optimizer = adam(model := classifier())
    for features, labels in batches(1):
        parameters, loss = list(model.parameters()), cross_entropy(model(features), labels)
        for each, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            each.grad = gradient
            dist.all_reduce(each.grad)
        optimizer.step()


class ClearsAfterItsClosure(torch.optim.Optimizer):
    def step(self, closure):
        closure()
        for each in self.param_groups[0]["params"]:
            each.data -= 0.01 * each.grad
        self.zero_grad()


@healthy()
def a_step_that_clears_the_gradients_of_its_closure():
    optimizer = ClearsAfterItsClosure((model := DDP(classifier())).parameters(), {"lr": 0.01})
    for features, labels in batches(1):
        optimizer.step(lambda: cross_entropy(model(features), labels).backward())  # noqa: B023


@healthy(updates="verified")
def holds_a_log_a_progress_bar_and_its_batches():
    model = classifier()
    with open("log", "a") as model.log:
        model.bar, model.batches = tqdm(total=5), [itertools.cycle(batches()), enumerate(batches())]
        train(DDP(model), data=batches(1))


@healthy(data="not checked: one rank feeds", replicas="not checked")
def a_pipeline_by_hand_as_in_picotron():
    optimizer = adam(part := nn.Sequential(nn.Linear(6, 6), nn.Tanh()))
    for features, _ in DataLoader(kit.examples(), 4):
        dist.recv(received := torch.empty(4, 6), 0) if rank() else dist.send((output := part(features)).detach(), 1)
        if rank():
            mse_loss(part(received.requires_grad_()), features).backward()
            dist.send(received.grad, 0)
        else:
            dist.recv(received := torch.empty(4, 6), 1)
            output.backward(received)
        optimizer.step()
        optimizer.zero_grad()


@finds(
    resume="wrong: the optimizer's state",
    cured_by="deepspeed.zero-universal-groups",
    needs="universal groups",
    options={"resume_args": ["{checkpoint}"]},
)
def resumes_from_a_universal_checkpoint():
    from deepspeed.checkpoint import ds_to_universal

    saved = sys.argv[3:]
    engine = engine_for(classifier(), 3, checkpoint={"load_universal": bool(saved)})
    if saved and rank() == 0:
        options = {"num_extract_workers": 1, "num_merge_workers": 1, "keep_temp_folder": False, "strict": True}
        folders = {"input_folder": saved[0], "output_folder": "zero/universal", "inject_missing_state": True}
        ds_to_universal.main(argparse.Namespace(**options, **folders))
    dist.barrier()
    if saved:
        engine.load_checkpoint("zero", "universal")
    for step, (features, labels) in list(enumerate(batches(), 1))[3 * bool(saved) :]:
        engine.backward(cross_entropy(engine(features), labels))
        engine.step()
        if step == 3:
            engine.save_checkpoint("zero")


def under_lightning(workers):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.body = classifier()

        def training_step(self, batch):
            self.log("loss", loss := cross_entropy(self.body(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self):
            return adam(self)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, **quiet)
    data = DataLoader(kit.examples(), 3, shuffle=True, num_workers=workers)
    trainer.fit(Module(), data, ckpt_path=sys.argv[3] if sys.argv[3:] else None)


@healthy(resume="verified", options={"resume_args": ["{checkpoint}"]})
def lightning_resumes_from_the_path_that_it_is_given():
    under_lightning(0)


@finds(resume="wrong: the batch", cured_by="lightning.resumed-epoch", options={"resume_args": ["{checkpoint}"]})
def lightning_resumes_with_workers():
    under_lightning(1)


if __name__ == "__main__":
    kit.main(globals())
