"""What a bug report's script has in place of our own, longer, helpers of the same names."""

import logging
import os
import pkgutil
import tempfile
import textwrap

import torch
import torch.distributed as dist


class RankFailure(Exception):
    def __init__(self, errors):
        self.errors = errors


def on_ranks(function, world_size, *args):
    """Calls `function(*args)` in new processes that share a gloo group, and returns their results."""

    def run(rank, folder):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
        os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size), OMP_NUM_THREADS="1")
        torch.set_num_threads(1)
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=world_size)
        torch.save(function(*args), f"{folder}/{rank}")
        dist.barrier()

    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.multiprocessing.start_processes(run, (folder,), world_size, start_method="fork")
        except torch.multiprocessing.ProcessExitedException as error:
            raise RankFailure({error.error_index: f"died with exit code {error.exit_code}"}) from None
        except torch.multiprocessing.ProcessRaisedException as error:
            logging.error(error)
            raise RankFailure({error.error_index: str(error)}) from None
        return [torch.load(f"{folder}/{rank}", weights_only=False) for rank in range(world_size)]


def wrap_for_good(module, target, wrapper):
    """From now on, a call of the target becomes `wrapper(original, ...)`."""
    path, _, name = f"{module}.{target}".rpartition(".")
    owner = pkgutil.resolve_name(path)
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def fault_named(known_error, failure):
    lines = "".join(failure.errors.values()).splitlines()
    choices = known_error.split("|") if known_error else ()
    if not (matches := [line for line in lines if any(words in line for words in choices)]):
        raise failure
    return False, textwrap.shorten(matches[-1], 110)


class Warnings(logging.Handler):
    def __init__(self, *loggers):
        super().__init__(logging.WARNING)
        self.text = ""
        for name in (None, *loggers):
            logging.getLogger(name).addHandler(self)

    def emit(self, record):
        self.text += record.getMessage() + "\n"
