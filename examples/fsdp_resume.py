"""Fine-tune distilgpt2 with FSDP on two CPU ranks, stop, and resume from one checkpoint: unpatched, then patched.

The two resumed runs differ by one line, `safe_modules.patch_all()`. Both are compared with a run that never stopped.
"""

import argparse
import os
import sys
import tempfile
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import track
from rich.table import Table

import safe_modules
from safe_modules.testing import RankFailure, enable_cpu_fsdp, run_ranks

RANKS, ROWS, TOKENS = 2, 2, 64
CHARACTERS_READ = 1_000_000  # Far more than a run uses, so a large file costs nothing.


def train(model_name, batches, steps, title, load=None, save=None, patch=False):
    """One rank of an ordinary accelerate job. Returns the mean loss of each step."""
    if patch:
        safe_modules.patch_all()
    enable_cpu_fsdp()
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=1,
        state_dict_type="SHARDED_STATE_DICT",
        auto_wrap_policy="transformer_based_wrap",
        use_orig_params=True,
    )
    accelerator = Accelerator(fsdp_plugin=plugin)
    torch.manual_seed(accelerator.process_index)
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, use_cache=False).train()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=3e-4))
    if load:
        accelerator.load_state(load)

    losses = {}
    for step in track(steps, f"{title:<18}", disable=not accelerator.is_main_process):
        tokens = batches[step % len(batches), accelerator.process_index]
        loss = model(input_ids=tokens, labels=tokens).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach().clone())
        losses[step + 1] = total.item() / RANKS
    if save:
        accelerator.save_state(save)
    return losses


def read_text(path):
    if path is None:
        return "\n".join(topics.values())  # Python's language reference, which every installation has.
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(CHARACTERS_READ)
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    except UnicodeError:
        sys.exit(f"{path} is not UTF-8 text; save it as UTF-8")


def make_batches(text, model_name):
    """Shuffled token ids, indexed by step, rank and row."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    tokens = torch.tensor(tokenizer(" ".join(text.split()), verbose=False)["input_ids"])
    per_step = RANKS * ROWS * TOKENS
    if len(tokens) < per_step:
        sys.exit(f"the text has {len(tokens)} tokens, and one step needs {per_step}")
    rows = tokens[: len(tokens) // per_step * per_step].view(-1, TOKENS)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].view(-1, RANKS, ROWS, TOKENS)


def report(unbroken, stock, patched, plot):
    table = Table("Step", "Unbroken", "Resumed, unpatched", "Resumed, patched", title="Training loss")
    for step in stock:
        table.add_row(str(step), *(f"{curve[step]:.6f}" for curve in (unbroken, stock, patched)))
    Console().print(table)

    figure = Figure(figsize=(8, 6), layout="constrained")
    loss_axes, gap_axes = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    loss_axes.plot(list(unbroken), list(unbroken.values()), color="0.7", linewidth=4, label="unbroken")
    gaps = {}
    for name, curve, style in (("unpatched", stock, "C3.-"), ("patched", patched, "C0.--")):
        differences = [loss - unbroken[step] for step, loss in curve.items()]
        gaps[name] = max(map(abs, differences))
        print(f"Resumed, {name}: the loss differs from the unbroken run by up to {gaps[name]:.3g}")
        loss_axes.plot(list(curve), list(curve.values()), style, label=f"resumed, {name}")
        gap_axes.plot(list(curve), differences, style)
    loss_axes.set(title="Resuming FSDP from a sharded checkpoint", ylabel="training loss")
    gap_axes.set(xlabel="step", ylabel="minus unbroken")
    loss_axes.legend()
    figure.savefig(plot, dpi=120)
    print(f"Saved the plot as {plot}")
    return gaps["patched"] == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="text to train on (default: Python's reference)")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a causal language model's name or folder")
    parser.add_argument("--stop", type=int, default=16, help="the step after which the job saves and stops")
    parser.add_argument("--steps", type=int, default=26, help="the steps in all")
    parser.add_argument("--output", type=Path, default=Path("demo-output"), metavar="FOLDER", help="for the plot")
    arguments = parser.parse_args()
    stop, end = arguments.stop, arguments.steps
    if not 0 < stop < end - 1:
        parser.error("--stop must be at least 1, and leave at least 2 of --steps")

    os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="", TOKENIZERS_PARALLELISM="false")
    warnings.filterwarnings("ignore", module="torch.distributed")  # FSDP1's deprecation notices would bury the result.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    text = read_text(arguments.text)
    try:
        arguments.output.mkdir(parents=True, exist_ok=True)
        batches = make_batches(text, arguments.model)
    except OSError as error:
        sys.exit(str(error))

    def job(steps, title, load=None, save=None, patch=False):
        return run_ranks(train, RANKS, arguments.model, batches, steps, title, load, save, patch, timeout=3600)[0]

    try:
        with tempfile.TemporaryDirectory(dir=arguments.output) as checkpoint:
            unbroken = job(range(end), "Unbroken")
            job(range(stop), "Until the stop", save=checkpoint)
            stock = job(range(stop, end), "Resumed, unpatched", load=checkpoint)
            patched = job(range(stop, end), "Resumed, patched", load=checkpoint, patch=True)
    except RankFailure as failure:
        sys.exit(str(failure))
    if not report(unbroken, stock, patched, arguments.output / "fsdp_resume.png"):
        sys.exit("The patched run should have equalled the unbroken one.")


if __name__ == "__main__":
    main()
