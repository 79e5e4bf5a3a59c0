"""What a save or a load costs beside 200 other checkpoints, or 5,000 other files, in one process."""

import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
from _table import report
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration

import safe_modules
from safe_modules.fixes._repro.trainer import Regression, quiet_trainer, regression_data
from safe_modules.testing import run_ranks

ROUNDS = 15


def milliseconds(action):
    start = time.perf_counter()
    action()
    return 1000 * (time.perf_counter() - start)


def added(action, before=lambda: None):
    """The median of what the patches add, in milliseconds."""
    differences = []
    for number in range(ROUNDS):
        costs = {}
        for patched in (False, True)[:: 1 if number % 2 else -1]:
            safe_modules.patch_all(only=None if patched else ())
            before()
            costs[patched] = milliseconds(action)
        differences.append(costs[True] - costs[False])
    return statistics.median(differences)


def accelerator_with_a_model(**project):
    accelerator, model = Accelerator(cpu=True, project_config=ProjectConfiguration(**project)), Regression()
    accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    return accelerator


def numbered_saves(folder, count):
    safe_modules.patch_all()
    accelerator = accelerator_with_a_model(project_dir=folder, automatic_checkpoint_naming=True, total_limit=count)
    for _ in range(count):
        accelerator.save_state()
    return added(accelerator.save_state), added(accelerator.load_state)


def trainer_saves(folder, count):
    safe_modules.patch_all()
    settings = {"max_steps": count, "save_steps": 1, "save_total_limit": count}
    (trainer := quiet_trainer("cpu", folder, Regression(), regression_data(), **settings)).train()

    def save():
        trainer.state.global_step += 1
        trainer._save_checkpoint(trainer.model, None)

    return (added(save),)


def beside_files(folder, count):
    accelerator, others = accelerator_with_a_model(), [Path(folder, f"{number}.png") for number in range(count)]
    for path in others:
        path.write_bytes(bytes(1000))
        os.utime(path, (0, 0))

    def remove_checkpoint():
        for name in os.listdir(folder):
            if not name.endswith(".png"):
                os.remove(f"{folder}/{name}")

    def link_and_unlink():
        with tempfile.TemporaryDirectory(dir=folder) as links:
            for path in others:
                os.link(path, f"{links}/{path.name}")

    def save():
        accelerator.save_state(folder)

    first, overwrite = added(save, remove_checkpoint), added(save, save)
    links = statistics.median(milliseconds(link_and_unlink) for _ in range(ROUNDS))
    return first, added(lambda: accelerator.load_state(folder), save), overwrite, links


def bare_saves(folder):
    def save_each():
        for number in range(1000):
            torch.save(torch.ones(100), f"{folder}/{number}.pt")

    def remove_each():
        for path in Path(folder).iterdir():
            path.unlink()

    return added(save_each, remove_each), added(save_each)


def measured(function, *counts):
    """Each of the function's figures, as text, at each of the counts."""
    figures = []
    for arguments in [(count,) for count in counts] or [()]:
        with tempfile.TemporaryDirectory() as folder:
            figures.append(run_ranks(function, 1, folder, *arguments, backend=None, timeout=600)[0])
    return [", ".join(f"{figure:.1f}" for figure in row) for row in zip(*figures, strict=True)]


if __name__ == "__main__":
    for what, figure in zip(("save", "load"), measured(numbered_saves, 2, 200), strict=True):
        report(f"Milliseconds added to a numbered {what}, with 2 and 200 kept", figure, "no growth")
    report("Milliseconds added to Trainer's save, with 2 and 200 kept", *measured(trainer_saves, 2, 200), "no growth")
    first, load, overwrite, links = measured(beside_files, 0, 5000)
    report("Milliseconds added to a first save, beside 0 and 5,000 files", first, "no growth")
    report("The same for a load", load, "no growth")
    report("The same for an overwrite, and what linking those files takes", f"{overwrite}; {links}", "the links")
    report("Microseconds added to a small `torch.save`: a new file, an overwrite", ", ".join(measured(bare_saves)))
