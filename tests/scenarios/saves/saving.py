"""Saves that are stopped, and checkpoints that are damaged, on real ranks."""

import json
import os
import random
import re
import shutil

import pytest
import torch
import torch.distributed as dist

from safe_modules import cli
from safe_modules.fixes._repro import Warnings
from safe_modules.fixes.saves._integrity import DamagedCheckpoint
from safe_modules.testing import RankFailure
from scenarios import fired, patched, recorded_collectives, stock
from scenarios.saves.accidents import Accident
from scenarios.saves.jobs import JOBS, AccelerateJob, load, save

SAVERS = ["save_state", "numbered save_state", "sharded save_state", "dcp", "zero, same tag", "trainer"]
# By mount. The buckets protect no overwrite, and DCP and DeepSpeed's `latest` need a rename unpatched too.
ON_MOUNTS = {
    "no rename": ["save_state", "numbered save_state", "trainer"],
    "flat bucket": ["save_state", "torch.save", "dcp", "zero, new tag", "trainer"],
    "cached attributes": ["save_state", "sharded save_state", "zero, same tag", "trainer, same step"],
}
ACCIDENT_SITES = [(name, "local") for name in JOBS] + [(n, mount) for mount, names in ON_MOUNTS.items() for n in names]
NEVER_CHECKED = ("training_args.bin", "step.txt", "latest", "zero_to_fp32.py", "zero_to_torch.py")
FULL_DISK = r"too large|unexpected pos|file write failed|iostream error"


def verify(path, capsys):
    capsys.readouterr()
    code = cli.main(["verify", str(path), "--json"])
    return code, json.loads(capsys.readouterr().out)


def contents(folder):
    return {str(path.relative_to(folder)): path for path in sorted(folder.rglob("*")) if path.is_file()}


def decay(path, content):
    """Change a file as a failing disk does, which leaves its time alone."""
    before = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def _strike(device, name, folder, accident, reset):
    """Stop the second save. One that ends first is made again, and struck earlier: ranks that race vary in both."""
    reset()
    with pytest.raises(RankFailure) as failure:
        patched(save, 2, device, name, folder, 2, accident)
    fate = failure.value.errors[accident.rank]
    if "before the accident" in fate and accident.kind != "full disk" and accident.when:
        earlier = accident.when / 2 if accident.kind == "moment" else accident.when - 1
        return _strike(device, name, folder, Accident(accident.kind, accident.rank, earlier, accident.mount), reset)
    assert re.search(FULL_DISK if accident.kind == "full disk" else "exit code -9", fate), (accident, fate)


def _load_or_refusal(device, name, folder):
    try:
        return load(device, name, folder)[0]
    except DamagedCheckpoint as error:
        return str(error)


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
    with pytest.raises(BaseException, match=FULL_DISK):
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

    @pytest.mark.parametrize(("name", "mount"), ACCIDENT_SITES)
    def test_a_stopped_save_loses_and_mixes_nothing(
        self, device, tmp_path, name, mount, share, capsys, record_property
    ):
        first, folder = tmp_path / "first", tmp_path / "run"
        patched(save, 2, device, name, first, 1)
        (first / "notes.txt").write_text("mine")

        def reset():
            shutil.rmtree(folder, ignore_errors=True)
            shutil.copytree(first, folder)

        reset()
        measured, chance = patched(save, 2, device, name, folder, 2, Accident(mount=mount)), random.Random(0)
        writers = [rank for rank, (count, _) in enumerate(measured) if count]
        operations = [("operation", rank, n) for rank in writers for n in range(measured[rank][0])]
        others = [("moment", rank, chance.uniform(0, measured[rank][1])) for rank in writers * 3]
        others += [("full disk", rank, size) for rank in writers for size in (0, 1000)]
        is_protected = name != "save_state" or mount in ("local", "cached attributes")
        for accident in share(operations, 2 if mount == "local" else 1) + share(others, int(mount == "local")):
            _strike(device, name, folder, Accident(*accident, mount), reset)
            record_property("interruption", accident[0])
            loaded = patched(_load_or_refusal, 2, device, name, folder)
            assert (folder / "notes.txt").read_text() == "mine"
            if not is_protected and "did not finish" in loaded[0]:
                continue
            assert loaded in ([{1}, {1}], [{2}, {2}]), accident
            if name != "torch.save":
                assert [row["state"] for row in verify(folder, capsys)[1] if row["restart_picks"]] == ["whole"], (
                    accident
                )
        if name != "numbered save_state" or loaded[0] == {1}:
            patched(save, 2, device, name, folder, 2)
            assert name == "torch.save" or verify(folder, capsys)[0] == 0

    @pytest.mark.parametrize("name", SAVERS)
    def test_damage_stops_every_rank(self, device, tmp_path, name, share, capsys):
        patched(save, 2, device, name, tmp_path, 1)
        chance = random.Random(0)
        files = [path for path in contents(tmp_path).values() if path.name not in NEVER_CHECKED]
        for path, is_cut in share([(path, is_cut) for path in files for is_cut in (False, True)], 2):
            sound = path.read_bytes()
            damaged, position = bytearray(sound), chance.randrange(len(sound) - 1)
            damaged[position] ^= 1 << chance.randrange(8)
            decay(path, sound[:position] if is_cut else damaged)
            patched(_fails_and_names_it, 2, device, name, tmp_path, path.name)
            code, (row,) = verify(tmp_path, capsys)
            assert (code, row["state"], {os.path.basename(file) for file in row["damaged"]}) == (
                1,
                "damaged",
                {path.name},
            )
            decay(path, sound)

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
        patched(save, 2, device, name, tmp_path, 1)
        operations = patched(save, 2, device, name, tmp_path, 1)[0][0]
        if is_torn:
            with pytest.raises(RankFailure):
                patched(save, 2, device, name, tmp_path, 1, Accident("operation", 0, operations * 3 // 5))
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
        decay(path, path.read_bytes()[:-4] + torch.tensor(7.0).numpy().tobytes())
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
