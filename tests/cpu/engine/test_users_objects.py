"""A script's own objects hold nothing of ours once they have been used, and are freed when it drops them."""

import gc
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import cloudpickle
import torch
from accelerate import Accelerator
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from scenarios import patched

FIXTURES = Path(__file__).parents[2] / "fixtures"


def _use_and_inspect(device):
    class Corpus(Dataset):  # cloudpickle sends a local class by value, as it does a script's.
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return 8

        def __getitem__(self, index):
            return index

    own_method, corpus, sampler = Corpus.set_epoch, Corpus(), DistributedSampler(range(8))
    sampler.set_epoch(3)
    list(loader := Accelerator(cpu=True).prepare(DataLoader(corpus, batch_size=2)))
    sharded, split, mesh = nn.Linear(4, 4), nn.Linear(4, 4), init_device_mesh("cpu", (2,))
    replaced = [*sharded.parameters(), *split.parameters()]
    fully_shard(sharded, mesh=mesh)
    parallelize_module(split, mesh, ColwiseParallel())
    ddp = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
    optimizer = torch.optim.AdamW(ddp.parameters())
    get_optimizer_state_dict(ddp, optimizer)
    assert not optimizer._optimizer_step_pre_hooks
    ddp(torch.ones(4)).sum().backward()
    optimizer.step()
    optimizer.state_dict()
    used = corpus, sampler, loader, sharded, split, ddp, ddp.module, optimizer, *replaced
    assert [name for each in used for name in vars(each) if "safe_modules" in name] == []
    assert Corpus.set_epoch is own_method and b"safe_modules" not in cloudpickle.dumps(corpus)
    # `swap_tensors`, with which `Module.to` converts a sharded model, refuses a weakly referenced tensor.
    assert not any(map(weakref.getweakrefs, [*replaced, *ddp.parameters()]))


class _Trial:
    def __init__(self):
        module = nn.Linear(4, 4)
        module.register_forward_hook(self.record)
        self.model = nn.parallel.DistributedDataParallel(module)
        self.model(torch.ones(4)).sum().backward()

    def record(self, *_):
        self.has_run = True


def _is_a_dropped_trial_freed(device):
    weight = weakref.ref(_Trial().model.module.weight)
    gc.collect()
    return weight() is None


def _use_what_was_pickled(device):
    Accelerator(cpu=True)
    objects = pickle.loads((FIXTURES / "objects-0.2.0.pkl").read_bytes())
    optimizer = objects["optimizer"]
    objects["model"](torch.ones(2)).sum().backward()
    optimizer.step()
    rows = [torch.cat(list(objects[name])).tolist() for name in ("loader", "skipping")]
    return rows, objects["sampler"].epoch, objects["replaced"].tolist(), len(optimizer.state_dict()["state"])


def test_they_hold_nothing_of_ours():
    patched(_use_and_inspect, 2, "cpu")


def test_a_model_whose_hook_leads_back_to_its_wrapper_is_freed():
    assert patched(_is_a_dropped_trial_freed, 2, "cpu") == [True, True]


def test_those_that_were_pickled_with_our_state_in_them_still_work():
    assert patched(_use_what_was_pickled, 1, "cpu") == [([list(range(8)), [6, 7]], 3, [[1.0, 1.0]], 2)]


_KEEPS_AN_ITERATOR = """
import safe_modules; safe_modules.patch_all()
import sys, accelerate, torch
accelerator = accelerate.Accelerator(cpu=True)
loader = accelerator.prepare(torch.utils.data.DataLoader(range(8)))
accelerator.load_state(accelerator.save_state(sys.argv[1]))
next(batches := iter(loader))
"""


def test_an_iterator_that_is_alive_at_exit_is_closed_quietly(tmp_path):
    command = [sys.executable, "-c", _KEEPS_AN_ITERATOR, tmp_path]
    assert "Traceback" not in subprocess.run(command, capture_output=True, text=True, check=True).stderr
