"""A job on two ranks that is stopped at any step resumes with the batches of an unbroken one, and ends on its bits."""

import itertools
import os
import random
import signal
import tempfile
import time
from typing import NamedTuple

import datasets
import numpy
import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from accelerate import Accelerator, DataLoaderConfiguration
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    PrinterCallback,
    TrainerCallback,
    TrainingArguments,
)

from safe_modules.fixes._repro.trainer import SIZES, Regression, quiet_trainer, weights
from safe_modules.fixes.data.repro.transformers import GROUPING
from scenarios import patched

EXAMPLES, STEPS = 32, 11
HAS_SIGTERM = hasattr(TrainingArguments, "enable_jit_checkpoint")
DRAWS = {
    "torch": lambda: torch.rand(()).item(),
    "python": lambda: random.random(),
    "numpy": lambda: numpy.random.rand(),
}


class Job(NamedTuple):
    loop: str
    data: str
    workers: int
    draws: str | None
    accumulation: int
    sampler: str
    dispatches: bool
    stop: int
    by_signal: bool
    persistent: bool = False

    def is_promised(self):
        """All but the limits in docs/resume.md."""
        if self.loop == "trainer" and transformers.__version__.startswith("4.55.") and self.accumulation == 3:
            return "stream" in self.data
        return not (self.persistent and self.workers and self.data == "stream")


def jobs(loop):
    has_trainer = loop == "trainer"
    return st.builds(
        Job,
        st.just(loop),
        st.sampled_from(["shuffled stream", "augmented", "list", "stream"]),
        st.integers(0, 2),
        st.sampled_from([*DRAWS, None]),
        st.integers(1, 3),
        st.sampled_from(["seedable", "random", *["by length"] * has_trainer]),
        st.booleans(),
        st.integers(1, STEPS - 1),
        st.booleans() if has_trainer and HAS_SIGTERM else st.just(False),
        st.booleans(),
    ).filter(Job.is_promised)


def _example(number, noise=0.0):
    return {"x": [number / EXAMPLES, noise, 1.0, 0.0], "labels": number / 10, "input_ids": [0] * (1 + number % 5)}


class _Augmented(Dataset):
    def __init__(self, draws):
        self.draws = draws

    def __len__(self):
        return EXAMPLES

    def __getitem__(self, number):
        return _example(range(EXAMPLES)[number], DRAWS[self.draws]() if self.draws else 0.0)


class _Stream(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return map(_example, random.Random(self.epoch).sample(range(EXAMPLES), EXAMPLES))


def _data(job):
    if job.data == "shuffled stream":
        table = datasets.Dataset.from_list(list(map(_example, range(EXAMPLES))))
        return table.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=6)
    return {"augmented": _Augmented(job.draws), "list": _Augmented(None), "stream": _Stream()}[job.data]


class _Collator(NamedTuple):
    draws: str | None

    def __call__(self, rows):
        shift = DRAWS[self.draws]() if self.draws else 0.0
        return default_collate([{"x": torch.tensor(r["x"]) + shift, "labels": torch.tensor(r["labels"])} for r in rows])


class _Preempting(TrainerCallback):
    """Signals one rank in the middle of a step."""

    def __init__(self, step):
        self.step, self.manager = step, None

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step + 1 == self.step and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
            while not self.manager.is_checkpoint_requested:
                time.sleep(0.01)


def _run_trainer(trainer, job, phase):
    if phase == "stopped":
        preempting = _Preempting(job.stop)
        preempting.manager = next(
            c.jit_manager for c in trainer.callback_handler.callbacks if hasattr(c, "jit_manager")
        )
        preempting.manager.kill_wait = 0
        trainer.add_callback(preempting)
    trainer.train(
        resume_from_checkpoint=f"{trainer.args.output_dir}/checkpoint-{job.stop}" if phase == "resumed" else None
    )


def _saving(job, phase):
    if job.by_signal:
        return {"save_strategy": "no", "enable_jit_checkpoint": True}
    return {"save_steps": job.stop if phase == "unbroken" else 1000}


def _trainer(device, job, model, folder, phase):
    options = _saving(job, phase) | {
        "max_steps": STEPS,
        "learning_rate": 0.01,
        "dataloader_num_workers": job.workers,
        "dataloader_persistent_workers": job.persistent and job.workers > 0,
        "dataloader_pin_memory": False,
        "gradient_accumulation_steps": job.accumulation,
        "remove_unused_columns": False,
        "accelerator_config": {"use_seedable_sampler": job.sampler != "random", "dispatch_batches": job.dispatches},
        **(GROUPING if job.sampler == "by length" and "stream" not in job.data else {}),
    }
    extras = {"data_collator": _Collator(job.draws)}
    _run_trainer(quiet_trainer(device, folder, model, _data(job), extras=extras, **options), job, phase)


class _Place(dict):
    def state_dict(self):
        return dict(self)

    def load_state_dict(self, state):
        self.update(state)


def _accelerate(device, job, model, folder, phase):
    config = DataLoaderConfiguration(
        dispatch_batches=job.dispatches,
        use_seedable_sampler=job.sampler == "seedable",
        use_stateful_dataloader=job.loop == "stateful",
    )
    accelerator = Accelerator(
        cpu=device == "cpu", dataloader_config=config, gradient_accumulation_steps=job.accumulation
    )
    loader = DataLoader(
        _data(job),
        2,
        shuffle="stream" not in job.data,
        num_workers=job.workers,
        collate_fn=_Collator(job.draws),
        persistent_workers=job.persistent and job.workers > 0,
    )
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01), loader)
    accelerator.register_for_checkpointing(place := _Place(step=0, batches=0))
    if phase == "resumed":
        accelerator.load_state(folder)
    while place["step"] < STEPS:
        skips = place["batches"] and job.loop != "stateful"
        for batch in accelerator.skip_first_batches(loader, place["batches"]) if skips else loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
            place["batches"] = 0 if accelerator.gradient_state.end_of_dataloader else place["batches"] + 1
            place["step"] += accelerator.sync_gradients
            if accelerator.sync_gradients and place["step"] == job.stop:
                accelerator.save_state(folder)
            if place["step"] == STEPS:
                break


def _trl(device, job, model, folder, phase):
    words = {str(number): number for number in range(SIZES["vocab_size"])}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="1", pad_token="2")
    columns = ("prompt", "chosen", "rejected") if job.loop == "DPO" else ("text",)
    chance = random.Random(0)
    texts = {name: [" ".join(chance.choices(list(words)[3:], k=4)) + " " for _ in range(EXAMPLES)] for name in columns}
    data = datasets.Dataset.from_dict(texts)
    if job.data == "shuffled stream":
        data = data.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=6)
    arguments = getattr(trl, f"{job.loop}Config")(
        folder,
        max_steps=STEPS,
        learning_rate=0.01,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=job.accumulation,
        dataloader_num_workers=job.workers,
        dataloader_pin_memory=False,
        accelerator_config={"dispatch_batches": False},
        use_cpu=device == "cpu",
        bf16=False,
        gradient_checkpointing=False,
        ddp_find_unused_parameters=False,
        report_to=[],
        disable_tqdm=True,
        **_saving(job, phase),
    )
    extras = {"ref_model": _llama()} if job.loop == "DPO" else {}
    kind = getattr(trl, f"{job.loop}Trainer")
    trainer = kind(model, args=arguments, train_dataset=data, processing_class=tokenizer, **extras)
    trainer.remove_callback(PrinterCallback)
    trainer.data_collator = _Masking(trainer.data_collator)
    _run_trainer(trainer, job, phase)


class _Masking(NamedTuple):
    collate: object

    def __call__(self, rows):
        batch = self.collate(rows)
        name = next(name for name in batch if name.endswith("input_ids"))
        batch[name] = batch[name].masked_fill(torch.rand(batch[name].shape) < 0.3, 0)
        return batch


def _llama():
    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(**SIZES, attention_dropout=0.1, use_cache=False))


def _train(device, job, folder, phase):
    model, seen = _llama() if job.loop in ("SFT", "DPO") else Regression(), []
    first_layer = next(each for each in model.modules() if not list(each.children()))
    first_layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].tolist()))
    for seed in (random.seed, numpy.random.seed, torch.manual_seed):
        seed(0)
    {"trainer": _trainer, "SFT": _trl, "DPO": _trl}.get(job.loop, _accelerate)(device, job, model, folder, phase)
    return seen, weights(model).tolist()


def _assert_resumes_exactly(device, job):
    with tempfile.TemporaryDirectory() as folder:
        phases = ["unbroken", *["stopped"] * job.by_signal, "resumed"]
        unbroken, *_, resumed = (patched(_train, 2, device, job, folder, phase) for phase in phases)
    for (all_batches, expected), (batches, got) in zip(unbroken, resumed, strict=True):
        assert 0 < len(batches) < len(all_batches) and batches == all_batches[-len(batches) :]
        assert got == expected


class TestResumeAnywhere:
    @pytest.mark.parametrize("loop", ["accelerate", "stateful", "trainer"])
    def test_a_job_that_stops_at_a_random_step(self, device, loop, pytestconfig):
        @settings(max_examples=150 if pytestconfig.getoption("exhaustive") else 12, phases=[Phase.generate])
        @given(jobs(loop))
        def resumes_exactly(job):
            _assert_resumes_exactly(device, job)

        resumes_exactly()

    @pytest.mark.parametrize(("loop", "data"), list(itertools.product(["SFT", "DPO"], ["list", "shuffled stream"])))
    def test_trl(self, device, loop, data):
        is_stream = data != "list"
        job = Job(loop, data, int(not is_stream), "torch", 2, "seedable", False, 6, HAS_SIGTERM and is_stream)
        _assert_resumes_exactly(device, job)

    @pytest.mark.parametrize("stop", [1, 5])
    def test_a_stateful_loader_whose_workers_share_a_shuffled_stream(self, device, stop):
        _assert_resumes_exactly(device, Job("stateful", "shuffled stream", 2, None, 1, "random", True, stop, False))
