"""What the programs share. Each is a function, which says in its decorator what a check must find."""

import os
import sys
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import safe_modules
from safe_modules.fixes._repro.ranks import take_a_device

device = "cpu"


class Expected(NamedTuple):
    verdicts: dict
    """By check: the verdict, a colon and part of the detail. No other check may be wrong, or have a note."""

    cured_by: str | None
    """The id of the fix that changes the run, or "" if that logs nothing."""

    options: dict
    on_devices: bool
    cause: str
    """Words in the cause of some finding."""

    needs: str


def finds(cured_by=None, options=None, on_devices=False, cause="", needs="", **verdicts):
    def mark(program):
        program.expected = Expected(verdicts, cured_by, options or {}, on_devices, cause, needs)
        return program

    return mark


def healthy(**verdicts):
    return finds(**dict.fromkeys(("data", "optimizer", "gradients", "hang"), "verified") | verdicts)


def main(programs):
    global device
    backend = take_a_device(device := sys.argv[2])
    if int(os.environ["WORLD_SIZE"]) > 1:
        dist.init_process_group(backend)
    # transformers 4 loads a CPU rank's optimizer onto "cpu:0".
    torch.serialization.register_package(12, lambda _: None, lambda storage, tag: storage if tag == "cpu:0" else None)
    torch.manual_seed(0)
    programs[sys.argv[1]]()
    if dist.is_initialized():
        dist.barrier()


def rank():
    return int(os.environ["RANK"])


def steps_in_time():
    """Stands for a clock by which the patched run happens to be the slower."""
    return 3 if any(entry.state == "active" for entry in safe_modules.status()) else 4


def here():
    return torch.device(device, None if device == "cpu" else torch.get_device_module(device).current_device())


def classifier(dropout=0.0):
    return nn.Sequential(
        nn.Linear(6, 12), nn.GELU(), nn.Dropout(dropout), nn.Linear(12, 11), nn.ReLU(), nn.Linear(11, 3)
    ).to(here())


def examples(count=24):
    features = torch.randn(count, 6, generator=torch.Generator().manual_seed(7)).to(here())
    return TensorDataset(features, features[:, :3].argmax(1))


def loader(count=24, **options):
    sampler = DistributedSampler(data := examples(count), int(os.environ["WORLD_SIZE"]), rank(), **options)
    return DataLoader(data, batch_size=3, sampler=sampler)


def batches(epochs=2, **options):
    """On two ranks, four in an epoch."""
    data = loader(**options)
    for epoch in range(epochs):
        data.sampler.set_epoch(epoch)
        yield from data


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01)


def train(model, optimizer=None, data=None, before_step=lambda: None, loss_of=cross_entropy):
    optimizer = optimizer or adam(model)
    for features, labels in batches() if data is None else data:
        loss_of(model(features).float(), labels).backward()
        before_step()
        optimizer.step()
        optimizer.zero_grad()


def language_model(kind, **settings):
    sizes = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "head_dim": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "initializer_range": 0.2}
    return kind(kind.config_class(**sizes, **heads, bos_token_id=1, eos_token_id=2, **settings))


def texts(count=32):
    return torch.randint(1, 40, (count, 5), generator=torch.Generator().manual_seed(7))
