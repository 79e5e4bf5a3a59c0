"""Loops that load a checkpoint in their own way, or for another reason than a restart."""

import asyncio
import itertools
import random
import shutil
from pathlib import Path

import datasets
import numpy
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import set_seed
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from safe_modules.fixes._repro import Warnings
from scenarios import patched, stock

FIXTURES = Path(__file__).parents[2] / "fixtures"


class Job:
    def __init__(self, device, trains=True, **config):
        torch.manual_seed(0)
        self.accelerator = Accelerator(cpu=device == "cpu", dataloader_config=DataLoaderConfiguration(**config))
        self.model, self.seen, self.warnings = self.accelerator.prepare(torch.nn.Linear(1, 1)), [], Warnings()
        if trains:
            self.optimizer = self.accelerator.prepare(torch.optim.SGD(self.model.parameters(), 0.1))

    def loader(self, data=range(16), **options):
        return self.accelerator.prepare(DataLoader(data, 2, **options))

    def step(self, batch):
        self.seen.append(batch.tolist())
        self.optimizer.step()

    def epoch(self, loader, steps=None):
        for number, batch in enumerate(loader, start=1):
            self.step(batch)
            if number == steps:
                break

    def save(self, folder):
        self.accelerator.save_state(folder)
        self.accelerator.wait_for_everyone()


def _skips_by_hand_after_a_break(device, folder, resumes):
    job = Job(device)
    loader = job.loader(shuffle=True)
    if not resumes:
        job.epoch(loader, 2)
        return job.save(folder)
    job.accelerator.load_state(folder)
    for number, batch in enumerate(loader):
        if number >= 2:
            job.step(batch)
    return job.seen, job.warnings.text


def _rolls_back(device, folder, resumes):
    job = Job(device)
    job.epoch(loader := job.loader(shuffle=True))
    job.save(folder)
    for _ in range(2):
        job.epoch(loader, 2)
        job.accelerator.load_state(folder)
    return job.seen, job.warnings.text


def _visits_another_checkpoint(device, folder, resumes):
    job = Job(device, use_seedable_sampler=True)
    loader = job.loader(shuffle=True)
    for epoch in range(3):
        job.epoch(loader)
        job.save(folder / str(epoch))
        job.accelerator.load_state(folder / "0")
    return job.seen, job.warnings.text


def _builds_a_loader_for_each_epoch(device, folder, resumes, seeds=True):
    job = Job(device, use_seedable_sampler=not seeds)
    for epoch in (2, 3) if resumes else (0, 1):
        loader = job.loader(shuffle=True, generator=torch.Generator().manual_seed(epoch) if seeds else None)
        if epoch == 2:
            job.accelerator.load_state(folder)
        job.epoch(loader)
        job.save(folder)
    return job.seen, job.warnings.text


def _builds_the_same_loader_for_each_epoch(device, folder, resumes):
    return _builds_a_loader_for_each_epoch(device, folder, resumes, seeds=False)


def _predicts(device, folder, resumes, trains=False):
    job = Job(device, trains=trains or not resumes, dispatch_batches=False)
    rows = datasets.Dataset.from_dict({"x": range(100 * resumes * trains, 100 * resumes * trains + 32)})
    loader = job.loader(rows.to_iterable_dataset(num_shards=8), collate_fn=lambda rows: torch.tensor(rows[0]["x"]))
    if resumes:
        job.accelerator.load_state(folder)
        return [batch.tolist() for batch in loader], job.warnings.text
    job.epoch(loader)
    return job.save(folder)


def _goes_on_with_another_stream(device, folder, resumes):
    return _predicts(device, folder, resumes, trains=True)


class _Shuffler(Sampler):
    def __init__(self):
        self.chance = random.Random(0)

    def __len__(self):
        return 16

    def __iter__(self):
        return iter(self.chance.sample(range(16), 16))

    def state_dict(self):
        return {"chance": self.chance.getstate()}

    def load_state_dict(self, state):
        self.chance.setstate(state["chance"])


def _registers_its_sampler(device, folder, resumes):
    job = Job(device)
    job.accelerator.register_for_checkpointing(sampler := _Shuffler())
    loader = job.loader(sampler=sampler, num_workers=1, persistent_workers=True)
    if resumes:
        job.accelerator.load_state(folder)
    job.epoch(loader)
    job.save(folder)
    return job.seen, job.warnings.text


def _winds_its_sampler(device, folder, resumes):
    job = Job(device)
    loader = job.loader(shuffle=True)
    if resumes:
        job.accelerator.load_state(folder)
        list(loader.batch_sampler)
    job.epoch(loader)
    job.save(folder)
    return job.seen


class _Corrupt(Dataset):
    def __init__(self):
        self.ready = asyncio.new_event_loop().create_future()  # It has no `__dict__` to search for generators.

    def __len__(self):
        return 32

    def __getitem__(self, number):
        if number == 21:
            raise OSError("image file is truncated")
        return number


def _skips_past_a_corrupt_example(device, folder, resumes):
    job = Job(device)
    loader = job.loader(_Corrupt(), num_workers=1)
    if resumes:
        job.accelerator.load_state(folder)
        job.epoch(job.accelerator.skip_first_batches(loader, 11))
        return job.seen, job.warnings.text
    job.epoch(loader, 6)
    return job.save(folder)


class _ByEpoch(_Shuffler):
    def set_epoch(self, epoch):
        self.chance = random.Random(epoch)


def _sets_the_epoch_and_skips(device, folder, resumes):
    job = Job(device)
    loader = job.loader(sampler=(sampler := _ByEpoch()))
    sampler.set_epoch(3)
    job.epoch(job.accelerator.skip_first_batches(loader, 1))
    return job.seen, job.warnings.text


def _shares_a_generator(device, folder, resumes):
    """With its evaluation loader, which has not run yet at the save."""
    job, generator = Job(device), torch.Generator().manual_seed(1)
    loader, evaluation = (job.loader(shuffle=shuffles, generator=generator) for shuffles in (True, False))
    if not resumes:
        job.epoch(loader, 2)
        return job.save(folder)
    job.accelerator.load_state(folder)
    for each in (job.accelerator.skip_first_batches(loader, 2), loader):
        job.epoch(each)
        list(evaluation)
    return job.seen


def _evaluates_several_times(device, folder, resumes):
    """As test-time augmentation does, from a checkpoint of its training script."""
    job = Job(device)
    loader, evaluation = job.loader(), job.loader(range(6), shuffle=True, generator=torch.Generator().manual_seed(1))
    if resumes:
        job.accelerator.load_state(folder)
        return len({str(list(evaluation)) for _ in range(3)})
    for _ in range(2):
        job.epoch(loader)
        list(evaluation)
    return job.save(folder)


def _cycles(device, folder, resumes):
    job = Job(device)
    loader = job.loader(shuffle=True, generator=torch.Generator().manual_seed(1))
    if resumes:
        job.accelerator.load_state(folder)
    job.epoch(itertools.islice(itertools.cycle(loader), 11 * resumes, None), 11)
    job.save(folder)
    return job.seen


def _prefetches_past_an_epochs_end(device, folder, resumes):
    """Its loader has finished the pass at the save, and its loop has two batches to go."""
    job = Job(device)
    loader = job.loader(shuffle=True, generator=torch.Generator().manual_seed(1))
    if resumes:
        job.accelerator.load_state(folder)
        job.epoch(job.accelerator.skip_first_batches(loader, 6))
    job.epoch(loader)
    job.save(folder)
    return job.seen


def _runs_through_a_zip(device, folder, resumes):
    job = Job(device)
    first, second = job.loader(shuffle=True, generator=torch.Generator().manual_seed(1)), job.loader()
    if resumes:
        job.accelerator.load_state(folder)
        list(zip(first, second, strict=True))
    job.epoch(batch for batch, _ in zip(first, second, strict=True))
    job.save(folder)
    return job.seen


def _sweeps_seeds_from_one_checkpoint(device, folder, resumes):
    job = Job(device, use_seedable_sampler=True)
    set_seed(seed := 1 + 10 * resumes)
    loader = job.loader(shuffle=True)
    if resumes:
        job.accelerator.load_state(folder)
        set_seed(seed)
    job.epoch(loader)
    job.save(folder)
    return job.seen


def _starts_each_fold_from_one_save(device, folder, resumes):
    job = Job(device)
    for fold in range(2):
        job.accelerator._dataloaders.clear()  # As `free_memory` does.
        torch.manual_seed(fold)
        loader = job.loader(shuffle=True)
        job.accelerator.load_state(folder) if fold else job.save(folder)
        job.epoch(loader)
    return job.seen


def _saves_on_one_rank(device, folder, resumes, offset=0, reseeds=False):
    """Returns how many examples the ranks' shares of a later epoch make up."""
    job = Job(device, use_seedable_sampler=True, data_seed=0)
    set_seed(job.accelerator.process_index)
    loader = job.loader(range(offset * resumes, offset * resumes + 32), shuffle=True)
    if resumes:
        job.accelerator.load_state(folder)
        if reseeds:
            set_seed(job.accelerator.process_index)
        else:
            job.epoch(job.accelerator.skip_first_batches(loader, 7))
        return len({int(each) for batch in loader for each in job.accelerator.gather(batch)})
    job.epoch(loader)
    if job.accelerator.is_main_process:
        job.accelerator.save_state(folder)
    return job.accelerator.wait_for_everyone()


def _saves_on_one_rank_and_changes_its_rows(device, folder, resumes):
    return _saves_on_one_rank(device, folder, resumes, offset=100)


def _saves_on_one_rank_and_seeds_again(device, folder, resumes):
    return _saves_on_one_rank(device, folder, resumes, reseeds=True)


def _skips_into_the_next_epoch(device, folder, resumes):
    job = Job(device, use_seedable_sampler=True)
    loader = job.loader(shuffle=True)
    if resumes:
        job.accelerator.load_state(folder)
        (rest := job.accelerator.skip_first_batches(loader, 1)).set_epoch(1)
        job.epoch(rest)
        return job.seen
    for number, batch in enumerate(loader, start=1):
        job.step(batch)
        if number == len(loader):
            job.save(folder)
    return None


def _changes_its_workers(device, folder, resumes):
    job = Job(device)
    loader = job.loader(shuffle=True, generator=torch.Generator().manual_seed(1), num_workers=0 if resumes else 2)
    if not resumes:
        job.epoch(loader, 6)
        return job.save(folder)
    job.accelerator.load_state(folder)
    job.epoch(job.accelerator.skip_first_batches(loader, 6))
    job.epoch(loader)
    return job.seen


class _SavesItsPosition(IterableDataset):
    def __init__(self, order):
        self.position, self.order, self.chance = 0, order, random.Random(5)

    def __iter__(self):
        for number in self.order(self.chance)[self.position :]:
            self.position += 1
            yield number

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class _ShufflesAndDraws(_SavesItsPosition):
    def __iter__(self):
        self.chance.shuffle(numbers := list(range(32)))
        for number in numbers[self.position :]:
            self.position += 1
            self.chance.random()
            yield number


def _shuffles_as_it_begins(device, folder, resumes, kind):
    job = Job(device, use_stateful_dataloader=True, dispatch_batches=False)
    loader = job.loader(kind(lambda chance: chance.sample(range(32), 32)), num_workers=1)
    if resumes:
        job.accelerator.load_state(folder)
    for number, batch in enumerate(loader):
        job.step(batch)
        if number == 4 and not resumes:
            job.save(folder)
    return job.seen


def _dispatches_and_saves_on_one_rank(device, folder, resumes):
    """Rank 0 refuses its record, as it has a new seed, and rank 1 cannot know that."""
    job = Job(device, dispatch_batches=True)
    loader = job.loader(range(64), shuffle=True, generator=torch.Generator().manual_seed(int(resumes)))
    if resumes:
        job.accelerator.load_state(folder)
        job.epoch(job.accelerator.skip_first_batches(loader, 5))
        return job.seen
    job.epoch(loader, 5)
    if job.accelerator.is_main_process:
        job.accelerator.save_state(folder)
    return job.accelerator.wait_for_everyone()


class _Drawing(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, number):
        worker = torch.utils.data.get_worker_info()
        return number + torch.rand(()).item() + (worker.seed % 997 if worker else 0)


class _LazyCollator:
    chance = None

    def __call__(self, examples):
        self.chance = self.chance or random.Random(7)
        return torch.tensor(examples) + self.chance.random()


def _unusual_loader(job, habit, start):
    persistent = {"num_workers": 1, "persistent_workers": True}
    if habit == "moves its files":
        rows = datasets.Dataset.from_dict({"path": [f"/scratch/{start}/{number}" for number in range(16)]})
        return job.loader(rows, shuffle=True, collate_fn=lambda rows: torch.tensor(int(Path(rows[0]["path"]).name)))
    generator = torch.Generator().manual_seed(job.accelerator.process_index + 5)
    options = {"keeps its workers": persistent, "collates lazily": persistent | {"collate_fn": _LazyCollator()}}
    return job.loader(_Drawing(), shuffle=True, generator=generator, **options.get(habit, {}))


def _unusual_job(device, folder, habit, start):
    """Saves after each of twelve steps, of which an epoch has four."""
    job = Job(device)
    loader = _unusual_loader(job, habit, start)
    if start:
        job.accelerator.load_state(folder / str(start))
    for epoch in range(start // 4, 3):
        skipped = max(start - 4 * epoch, 0)
        if habit == "draws from its generator" and not skipped:
            torch.rand(1, generator=loader.generator)
        for number, batch in enumerate(job.accelerator.skip_first_batches(loader, skipped) if skipped else loader):
            job.step(batch)
            if (step := 4 * epoch + skipped + number + 1) % 4:
                job.save(folder / str(step))
        job.save(folder / str(4 * epoch + 4))
    return job.seen


def _epochs(device, folder, habit, resumes):
    """Four epochs, with a save after the second."""
    job = Job(device, use_seedable_sampler=habit.endswith("seedable"))
    loader = job.loader(shuffle=True)
    if resumes:
        if habit == "counts its examples first":
            list(loader)
        job.accelerator.load_state(folder)
    for epoch in range(2 * (resumes and not habit.startswith("runs through")), 4):
        if resumes and epoch < 2:
            list(loader)
            continue
        job.epoch(loader, 3 if habit == "has epochs of three steps" else None)
        if epoch == 1:
            job.save(folder)
            job.seen.clear()
    return job.seen


def _size_after_rollouts(device, folder):
    job, sizes = Job(device), []
    for rollout in range(1, 31):
        job.epoch(job.loader(range(rollout), shuffle=True, generator=torch.Generator()))
        if rollout % 15 == 0:
            job.save(folder)
            sizes.append((folder / "data_order_0.pt").stat().st_size)
    return sizes


class Noisy(Dataset):
    """Notes in a file each example that is read."""

    def __init__(self, log, draws):
        self.log, self.draws, self.own = log, draws, numpy.random.default_rng(0)

    def __len__(self):
        return 200

    def __getitem__(self, number):
        with self.log.open("a") as file:
            file.write(".")
        if self.draws == "made at first use" and not hasattr(self, "lazy"):
            self.lazy = random.Random(torch.utils.data.get_worker_info().id)
        draws = {
            "torch": lambda: torch.rand(()).item(),
            "its own": self.own.random,
            "made at first use": lambda: self.lazy.random(),
        }
        return number + draws.get(self.draws, float)()


def read_with_workers(device, folder, draws, options, resumes):
    """Returns the batches after the save, which is 90 into the second epoch, and the examples read to get the first."""
    torch.manual_seed(0)
    accelerator, log, seen = Accelerator(cpu=device == "cpu"), folder / f"read-{resumes}", []
    loader = accelerator.prepare(DataLoader(Noisy(log, draws), 2, shuffle=True, num_workers=2, **options))
    if resumes:
        accelerator.load_state(folder / "checkpoint")
        first = next(rest := iter(accelerator.skip_first_batches(loader, 90))).tolist()
        count = len(log.read_text())
        return [first, *(batch.tolist() for batch in rest), next(iter(loader)).tolist()], count
    list(loader)
    for number, batch in enumerate(loader, start=1):
        seen.append(batch.tolist())
        if number == 90:
            accelerator.save_state(folder / "checkpoint")
    return [*seen[90:], next(iter(loader)).tolist()], None


class TestResumeLoops:
    @pytest.mark.parametrize(
        ("program", "world_size"),
        [
            (_skips_by_hand_after_a_break, 2),
            (_rolls_back, 2),
            (_visits_another_checkpoint, 1),
            (_builds_a_loader_for_each_epoch, 1),
            (_builds_the_same_loader_for_each_epoch, 1),
            (_predicts, 1),
            (_goes_on_with_another_stream, 1),
            (_registers_its_sampler, 1),
            (_winds_its_sampler, 2),
            (_skips_past_a_corrupt_example, 1),
            (_sets_the_epoch_and_skips, 2),
            (_shares_a_generator, 1),
            (_evaluates_several_times, 1),
            (_cycles, 1),
            (_prefetches_past_an_epochs_end, 1),
            (_runs_through_a_zip, 1),
            (_sweeps_seeds_from_one_checkpoint, 1),
            (_starts_each_fold_from_one_save, 2),
            (_saves_on_one_rank, 2),
            (_saves_on_one_rank_and_changes_its_rows, 2),
            (_saves_on_one_rank_and_seeds_again, 2),
            (_skips_into_the_next_epoch, 1),
            (_changes_its_workers, 1),
            (_dispatches_and_saves_on_one_rank, 2),
        ],
    )
    def test_a_loop_that_was_right_keeps_its_order_and_is_not_warned(self, device, tmp_path, program, world_size):
        got, expected = (
            [launch(program, world_size, device, tmp_path / launch.__name__, resumes) for resumes in (False, True)]
            for launch in (patched, stock)
        )
        assert got == expected

    @pytest.mark.parametrize(
        "habit", ["runs through", "runs through, seedable", "counts its examples first", "has epochs of three steps"]
    )
    def test_a_restart_between_epochs_is_exact(self, device, tmp_path, habit):
        assert patched(_epochs, 2, device, tmp_path, habit, False) == patched(_epochs, 2, device, tmp_path, habit, True)

    @pytest.mark.parametrize(
        "habit",
        ["seeds each rank", "draws from its generator", "keeps its workers", "collates lazily", "moves its files"],
    )
    def test_restarts_in_a_row_are_exact(self, device, tmp_path, habit):
        unbroken = patched(_unusual_job, 2, device, tmp_path, habit, 0)
        for start in (4, 5, 6):
            assert patched(_unusual_job, 2, device, tmp_path, habit, start) == [each[start:] for each in unbroken]

    @pytest.mark.parametrize("kind", [_SavesItsPosition, _ShufflesAndDraws])
    def test_a_stream_that_shuffles_as_it_begins_keeps_its_examples(self, device, tmp_path, kind):
        unbroken, resumed = (patched(_shuffles_as_it_begins, 1, device, tmp_path, each, kind)[0] for each in (0, 1))
        assert resumed == unbroken[5:]

    def test_finished_loaders_are_left_out_of_the_checkpoint(self, device, tmp_path):
        earlier, later = patched(_size_after_rollouts, 1, device, tmp_path)[0]
        assert earlier == later

    @pytest.mark.parametrize(
        ("draws", "persistent"), [("torch", False), ("torch", True), ("its own", True), ("made at first use", False)]
    )
    def test_workers_go_on_with_their_random_numbers_at_once(self, device, tmp_path, draws, persistent):
        job = read_with_workers, 1, device, tmp_path, draws, {"persistent_workers": persistent}
        (expected, _), (got, count) = (patched(*job, resumes)[0] for resumes in (False, True))
        assert got == expected and count <= 30

    @pytest.mark.parametrize(
        ("stored", "draws", "is_read_again"),
        [("format-1/workers", "torch", True), ("format-1/workers", None, False), ("format-2/workers", "torch", False)],
    )
    def test_stored_checkpoints_resume_exactly(self, device, tmp_path, stored, draws, is_read_again):
        expected = stock(read_with_workers, 1, device, tmp_path, draws, {}, False)[0][0]
        shutil.rmtree(tmp_path / "checkpoint")
        shutil.copytree(FIXTURES / stored, tmp_path / "checkpoint")
        got, count = patched(read_with_workers, 1, device, tmp_path, draws, {}, True)[0]
        assert got == expected and (count > 180) == is_read_again
