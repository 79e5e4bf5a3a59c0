"""Bare loops that save, and resume if they find the file."""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel as DDP

from check.programs import kit
from check.programs.kit import adam, classifier, finds, healthy, rank

EXACT = "verified: the same next 2 steps, bit for bit"


def by_epoch(forgets="", examples=24, resumes=True, then=lambda model: None):
    model, data, path = DDP(classifier(0.2)), kit.loader(examples), f"last-{rank()}.pt"
    optimizer = adam(model)
    parts = {
        "model": model,
        "optimizer": optimizer,
        "schedule": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9),
    }
    generator = torch if kit.device == "cpu" else torch.get_device_module(kit.device)
    torch.manual_seed(rank())
    saved = torch.load(path) if resumes and os.path.exists(path) else {"epoch": 0}
    for name in saved.keys() & parts.keys() - set(forgets.split()):
        parts[name].load_state_dict(saved[name])
    if "random" in saved and "random" not in forgets:
        generator.set_rng_state(saved["random"])
    for epoch in range(saved["epoch"] if forgets != "epoch" else 0, 3):
        data.sampler.set_epoch(epoch)
        for features, labels in data:
            kit.train(model, optimizer, [(features, labels)])
            parts["schedule"].step()
            then(model)
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save(state | {"epoch": epoch + 1, "random": generator.get_rng_state()}, path)


@healthy(resume=EXACT, on_devices=True)
def restores_everything_and_exports_weights_first():
    by_epoch(then=lambda model: rank() or torch.save(model.state_dict(), "best.pt"))


@healthy(resume=EXACT, options={"steps": 3})
def saves_only_after_a_long_epoch():
    by_epoch(examples=600)


@healthy(resume="not checked: it started over; give a --resume-command")
def resumes_only_when_told():
    by_epoch(resumes="--resume" in sys.argv)


@healthy(resume=EXACT, options={"resume_args": ["--resume"]})
def is_told_to_resume():
    resumes_only_when_told()


@healthy(resume=EXACT, options={"is_in_place": True})
def resumes_in_place():
    by_epoch()


@healthy(resume="not checked: it started over")
def caches_a_random_split_and_never_resumes():
    path = f"split-{rank()}.pt"
    if os.path.exists(path):
        torch.load(path)
    else:
        torch.save(torch.randperm(9), path)
    by_epoch(resumes=False)


@finds(resume="note: the epochs were cut short", options={"steps": 3})
def finds_its_place_in_the_schedule_from_the_epoch():
    model, data = DDP(classifier()), kit.loader(600)
    optimizer, first = adam(model), 0
    if os.path.exists("last.pt"):
        weights, state, first = torch.load("last.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 300, last_epoch=first * len(data) - 1)
    for epoch in range(first, 3):
        data.sampler.set_epoch(epoch)
        for batch in data:
            kit.train(model, optimizer, [batch])
            schedule.step()
        if rank() == 0:
            torch.save((model.state_dict(), optimizer.state_dict(), epoch + 1), "last.pt")


@healthy(resume=EXACT)
def saves_by_the_clock():
    model = DDP(classifier())
    optimizer, first = adam(model), 0
    if os.path.exists("last.pt"):
        weights, state, first = torch.load("last.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    for step, batch in list(enumerate(kit.batches(), 1))[first:]:
        kit.train(model, optimizer, [batch])
        if step == kit.steps_in_time() and rank() == 0:
            torch.save((model.state_dict(), optimizer.state_dict(), step), "last.pt")


@healthy(resume=EXACT)
def saves_shards_in_the_background():
    model = fully_shard(classifier(), mesh=init_device_mesh(kit.device, (2,)))
    optimizer, first, for_saves = adam(model), 0, dist.new_group()
    if os.path.exists("shards/.metadata"):
        weights, state = get_state_dict(model, optimizer)
        dcp.load({"weights": weights, "state": state}, checkpoint_id="shards")
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
        first = 3
    saving = None
    for step, batch in list(enumerate(kit.batches(), 1))[first:]:
        kit.train(model, optimizer, [batch], loss_of=cross_entropy)
        if step == 3:
            state = dict(zip(("weights", "state"), get_state_dict(model, optimizer), strict=True))
            saving = dcp.async_save(state, checkpoint_id="shards", process_group=for_saves)
    if saving:
        saving.result()


@finds(resume="wrong: the weights of step 5 differ")
def forgets_the_weights():
    by_epoch("model")


@finds(resume="wrong: the optimizer's state of step 5 differs on rank 0, in exp_avg")
def forgets_the_optimizer():
    by_epoch("optimizer")


@finds(resume="wrong: the learning rate of step 6 differs")
def forgets_the_schedule():
    by_epoch("schedule")


@finds(resume="wrong: the batch of step 5 differs")
def forgets_the_epoch():
    by_epoch("epoch")


@finds(resume="wrong: the random numbers of step 5 differ", on_devices=True)
def forgets_the_random_state():
    by_epoch("random")


@finds(resume="wrong: not 0.004132; it also loses the random numbers")
def forgets_the_schedule_and_the_random_state():
    by_epoch("schedule random")


@healthy(resume=EXACT, options={"resume_args": ["{checkpoint}"]})
def is_given_the_name_to_which_its_save_was_renamed():
    model, first = DDP(classifier()), 0
    optimizer = adam(model)
    if sys.argv[3:]:
        weights, state, first = torch.load(sys.argv[3])
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    for step, batch in list(enumerate(kit.batches(), 1))[first:]:
        kit.train(model, optimizer, [batch])
        if step == 3 and rank() == 0:
            torch.save((model.state_dict(), optimizer.state_dict(), step), "partial")
            os.replace("partial", f"step {os.getpid()}.pt")


@finds(resume="wrong: crashed on rank")
def cannot_load_what_it_saved():
    model = classifier()
    if os.path.exists("weights.pt"):
        model.load_state_dict(torch.load("weights.pt"))
    model = DDP(model)
    kit.train(model, before_step=lambda: rank() or torch.save(model.state_dict(), "weights.pt"))


if __name__ == "__main__":
    kit.main(globals())
