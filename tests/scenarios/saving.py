"""Saves that are stopped, and checkpoints that are damaged, on real ranks."""

import json
import os
import random
import shutil

import pytest
import torch
import torch.distributed as dist

from safe_modules import cli
from safe_modules.repro._logs import Warnings
from safe_modules.testing import RankFailure
from scenarios import fired, patched, recorded_collectives, stock
from scenarios.saving_jobs import JOBS, AccelerateJob, Accident, load, save

SAVERS = [name for name in JOBS if name != "trainer, same step"]


def verify(path, capsys):
    capsys.readouterr()
    code = cli.main(["verify", str(path), "--json"])
    return code, json.loads(capsys.readouterr().out)


def contents(folder):
    return {str(path.relative_to(folder)): path for path in sorted(folder.rglob("*")) if path.is_file()}


def _fails_and_names_it(device, name, folder, file):
    with pytest.raises(BaseException, match=rf"(?s){file}.*SAFE_MODULES_LOAD_DAMAGED"):
        load(device, name, folder)


def _node_local(device, name, folder, step):
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    if device != "cpu":  # accelerate would put both "nodes" on this machine's first device.
        own = str(torch.empty(0, device=device).device)
        os.environ.update(ACCELERATE_TORCH_DEVICE=own, ACCELERATE_BYPASS_DEVICE_MAP="true")
    job = JOBS[name](device, str(folder / f"node {dist.get_rank()}"), on_each_node=True)
    return job.save(step, Accident()) if step else job.load()


def _main_rank_alone(device, folder):
    job = AccelerateJob(device, str(folder))
    job.save(1, Accident())
    next(job.model.parameters()).data += 1
    with recorded_collectives() as names:
        if dist.get_rank() == 0:
            job.accelerator.save_state(folder)
    dist.barrier()
    warnings = Warnings()
    with recorded_collectives() as more_names:
        job.accelerator.load_state(folder, map_location="cpu")
    return names + more_names, warnings.text


def _only_rank_1_has_an_accelerator(device, folder):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    if dist.get_rank() == 0:
        return None
    job = JOBS["numbered save_state"](device, str(folder))
    job.accelerator.save_state()
    warnings = Warnings()
    job.accelerator.load_state(map_location="cpu")
    return job.accelerator.num_processes, warnings.text


def _full_disk(device, name, folder):
    with pytest.raises(BaseException, match=r"too large|unexpected pos|file write failed|iostream error"):
        save(device, name, folder, 2, Accident("full disk", 0, 1000))


def _healthy(device, name, folder):
    save(device, name, folder, 1)
    return fired()


def _overridden(device, folder):
    os.environ["SAFE_MODULES_LOAD_DAMAGED"] = " True"
    return load(device, "save_state", folder)


class TestSaving:
    @pytest.fixture
    def share(self, request):
        """Picks a seeded few, or all with `--exhaustive`."""
        is_exhaustive, chooser = request.config.getoption("exhaustive"), random.Random(request.node.name)
        return lambda items, count: items if is_exhaustive else chooser.sample(items, count)

    @pytest.mark.parametrize("name", JOBS)
    def test_a_stopped_save_loses_and_mixes_nothing(self, device, tmp_path, name, share, capsys, record_property):
        first, folder = tmp_path / "first", tmp_path / "run"
        patched(save, 2, device, name, first, 1)
        (first / "notes.txt").write_text("mine")
        shutil.copytree(first, folder)
        measured, chance = patched(save, 2, device, name, folder, 2), random.Random(0)
        operations = [Accident("operation", rank, n) for rank, (count, _) in enumerate(measured) for n in range(count)]
        moments = [Accident("moment", n % 2, chance.uniform(0, measured[n % 2][1])) for n in range(10)]
        full_disks = [Accident("full disk", rank, size) for rank in range(2) for size in (0, 1000)]
        accidents = share(operations, 3) + share(moments, 1) + share(full_disks, 1)
        for accident in accidents:
            shutil.rmtree(folder)
            shutil.copytree(first, folder)
            try:
                patched(save, 2, device, name, folder, 2, accident)
            except RankFailure:
                record_property("interruption", repr(accident))
            loaded = [steps for steps, _ in patched(load, 2, device, name, folder)]
            assert loaded in ([{1}, {1}], [{2}, {2}]), accident
            assert (folder / "notes.txt").read_text() == "mine"
            assert [row["state"] for row in verify(folder, capsys)[1] if row["restart_picks"]] == ["whole"], accident
        patched(save, 2, device, name, folder, 2)
        assert verify(folder, capsys)[0] == 0

    @pytest.mark.parametrize("name", SAVERS)
    def test_damage_stops_every_rank(self, device, tmp_path, name, share, capsys):
        patched(save, 2, device, name, tmp_path, 1)
        chance = random.Random(0)
        files = [path for path in contents(tmp_path).values() if path.name != "training_args.bin"]
        for path, is_cut in share([(path, is_cut) for path in files for is_cut in (False, True)], 3):
            sound = path.read_bytes()
            damaged, position = bytearray(sound), chance.randrange(len(sound) - 1)
            damaged[position] ^= 1 << chance.randrange(8)
            path.write_bytes(sound[:position] if is_cut else damaged)
            patched(_fails_and_names_it, 2, device, name, tmp_path, path.name)
            code, (row,) = verify(tmp_path, capsys)
            assert (code, row["state"], {os.path.basename(file) for file in row["damaged"]}) == (
                1,
                "damaged",
                {path.name},
            )
            path.write_bytes(sound)

    @pytest.mark.parametrize("name", SAVERS)
    def test_with_unpatched_jobs(self, device, tmp_path, name, capsys):
        ours, theirs = tmp_path / "ours", tmp_path / "theirs"
        assert patched(_healthy, 2, device, name, ours) == [{}, {}]
        stock(save, 2, device, name, theirs, 1)
        for file, path in contents(theirs).items():
            if file.endswith((".safetensors", ".distcp", "optimizer.bin", "optimizer.pt")):
                assert (ours / file).read_bytes() == path.read_bytes()
        assert stock(load, 2, device, name, ours) == [({1}, "")] * 2
        assert [steps for steps, _ in patched(load, 2, device, name, theirs)] == [{1}, {1}]
        code, (row,) = verify(theirs, capsys)
        assert (code, row["checksums"], row["optimizer"], row["restart_picks"]) == (0, False, True, True)

    @pytest.mark.parametrize("name", ["save_state", "sharded save_state", "dcp"])
    @pytest.mark.parametrize("is_torn", [False, True])
    def test_an_unpatched_job_overwrites_the_folder(self, device, tmp_path, name, is_torn, capsys):
        operations = patched(save, 2, device, name, tmp_path, 1)[0][0]
        if is_torn:
            with pytest.raises(RankFailure):
                patched(save, 2, device, name, tmp_path, 1, Accident("operation", 0, operations * 3 // 4))
        stock(save, 2, device, name, tmp_path, 2)
        for steps, warnings in patched(load, 2, device, name, tmp_path):
            assert steps == {2} and ("stale" in warnings or "no checksums" in warnings)
        assert verify(tmp_path, capsys)[0] == 0

    def test_a_torn_first_save_is_not_taken_for_an_old_checkpoint(self, device, tmp_path, capsys):
        with pytest.raises(RankFailure):
            patched(save, 2, device, "save_state", tmp_path, 1, Accident("full disk", 0, 6000))
        patched(_fails_and_names_it, 2, device, "save_state", tmp_path, "did not finish")
        code, (row,) = verify(tmp_path, capsys)
        assert (code, row["state"], row["restart_picks"]) == (1, "torn", False)

    @pytest.mark.parametrize("name", ["numbered save_state", "trainer, same step"])
    def test_a_full_disk_raises_on_every_rank_and_stock_can_resume(self, device, tmp_path, name):
        patched(save, 2, device, name, tmp_path, 1)
        patched(_full_disk, 2, device, name, tmp_path)
        (steps, warnings), _ = (stock if "trainer" in name else patched)(load, 2, device, name, tmp_path)
        assert steps == {1} and ("passed over" in warnings or "trainer" in name)

    def test_the_main_rank_saves_alone(self, device, tmp_path):
        (names, warnings), (other_names, other_warnings) = patched(_main_rank_alone, 2, device, tmp_path)
        assert (names, other_names, warnings) == ([], [], "")
        assert "random_states_1.pkl is stale" in other_warnings

    def test_an_accelerator_of_one_process_inside_the_programs_own_group(self, device, tmp_path):
        assert patched(_only_rank_1_has_an_accelerator, 2, device, tmp_path) == [None, (1, "")]

    def test_deleted_optional_files_only_warn(self, device, tmp_path):
        patched(save, 2, device, "trainer", tmp_path, 1)
        (tmp_path / "checkpoint-1" / "training_args.bin").write_text("never read")
        for file in ("optimizer.pt", "rng_state_1.pth"):
            (tmp_path / "checkpoint-1" / file).unlink()
        _, (_, warnings) = patched(load, 2, device, "trainer", tmp_path)
        assert "optimizer.pt is missing" in warnings and "no rng_state_1.pth" in warnings

    def test_the_override(self, device, tmp_path):
        patched(save, 2, device, "save_state", tmp_path, 1)
        path = tmp_path / "model.safetensors"
        path.write_bytes(path.read_bytes()[:-4] + torch.tensor(7.0).numpy().tobytes())
        for steps, warnings in patched(_overridden, 2, device, tmp_path):
            assert steps == {1, 7} and "model.safetensors differs" in warnings

    @pytest.mark.parametrize("name", ["save_state", "trainer"])
    def test_node_local_disks(self, device, tmp_path, name):
        for step in (1, 2):
            patched(_node_local, 2, device, name, tmp_path, step)
            if step == 1:
                shutil.copytree(tmp_path, first := tmp_path.with_suffix(".first"))
        assert patched(_node_local, 2, device, name, tmp_path, None) == [{2}, {2}]
        if name == "trainer":  # As if the second node had been killed before its commit.
            shutil.rmtree(tmp_path / "node 1")
            shutil.copytree(first, tmp_path, dirs_exist_ok=True)
            assert patched(_node_local, 2, device, name, tmp_path, None) == [{1}, {1}]
