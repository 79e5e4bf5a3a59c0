"""What a save leaves alone, and what a load makes of a folder that its owner has changed."""

import json
import os
import pickle
import re
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, trainer_utils

from safe_modules.fixes._repro import Warnings
from safe_modules.fixes._repro.trainer import SIZES, Regression, quiet_trainer, regression_data, token_data
from safe_modules.fixes.saves.repro import die
from safe_modules.testing import RankFailure
from scenarios import patched, recorded_collectives, stock
from scenarios.saves.accidents import MOUNTS, Accident
from scenarios.saves.jobs import JOBS, load, save
from scenarios.saves.saving import FULL_DISK, contents, decay

MANIFEST = "safe_modules_manifest.json"


def _accelerator():
    accelerator = Accelerator(cpu=True)
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    return accelerator, *accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))


def _visible(folder):
    return {name: path.read_bytes() for name, path in contents(folder).items() if "safe_modules_" not in name}


def _with_hooks(device, folder):
    """What the hook sees in each save, and what is left."""
    accelerator, *_ = _accelerator()
    views = []

    def hook(models, weights, out):
        views.append(_visible(folder))
        with open(folder / "log.txt", "a") as log:
            log.write("saving\n")
        torch.save(len(views), folder / "part")
        os.replace(folder / "part", folder / "count.pt")
        if len(views) == 1:
            (folder / "best").mkdir()
            save_file({"lora": torch.ones(2)}, folder / "best" / "adapter_model.safetensors")

    folder.mkdir()
    torch.save({"teacher": torch.ones(4)}, folder / "pytorch_model.bin")
    accelerator.register_save_state_pre_hook(hook)
    warnings = Warnings()
    for _ in range(3):
        accelerator.save_state(folder)
    accelerator.load_state(folder)
    views = [{name: content for name, content in view.items() if "random" not in name} for view in views]
    return views, sorted(_visible(folder)), warnings.text


def test_hooks_see_and_leave_what_they_do_unpatched(tmp_path):
    assert patched(_with_hooks, 1, "cpu", tmp_path / "ours") == stock(_with_hooks, 1, "cpu", tmp_path / "theirs")


def _rewrite_a_large_file(device, folder, step):
    accelerator, *_ = _accelerator()

    def hook(models, weights, out):
        (folder / "replay.raw").write_bytes(bytes([step]) * 3_000_000)
        if step == 2:
            die()

    accelerator.register_save_state_pre_hook(hook)
    accelerator.save_state(folder)


def test_a_large_file_that_a_hook_writes_in_place_is_kept_too(tmp_path):
    patched(_rewrite_a_large_file, 1, "cpu", tmp_path, 1)
    with pytest.raises(RankFailure, match="exit code -9"):
        patched(_rewrite_a_large_file, 1, "cpu", tmp_path, 2)
    assert set((tmp_path / ".safe_modules_previous" / "replay.raw").read_bytes()) == {1}


def _on_a_mount(device, folder, mount):
    MOUNTS[mount]()
    accelerator, *_ = _accelerator()
    warnings = Warnings()
    for _ in range(2):
        accelerator.save_state(folder, safe_serialization=False)
    accelerator.load_state(folder)
    return warnings.text


@pytest.mark.parametrize("mount", ["no rename", "flat bucket"])
def test_a_bucket_gets_one_line(tmp_path, mount):
    (log,) = patched(_on_a_mount, 1, "cpu", tmp_path, mount)
    assert log.count("safe_modules:") == 1 and "give each save a new name" in log


def _local_steps(device, folder):
    accelerator, model, optimizer = _accelerator()
    with accelerator.no_sync(model):
        model(torch.full((4,), dist.get_rank() + 1.0)).sum().backward()
        optimizer.step()
    accelerator.save_state(folder)
    dist.barrier()
    warnings = Warnings()
    accelerator.load_state(folder, map_location="cpu")
    return warnings.text


def test_replicas_that_differ_on_purpose_load_quietly(tmp_path):
    assert patched(_local_steps, 2, "cpu", tmp_path) == ["", ""]


def _change_format(device, folder):
    accelerator, *_ = _accelerator()
    accelerator.save_state(folder)
    accelerator.save_state(folder, safe_serialization=False)
    accelerator.load_state(folder)


def test_older_weights_that_would_hide_the_new_ones_are_named(tmp_path):
    with pytest.raises(RankFailure, match=r"model.safetensors is from before this save.*pytorch_model.bin"):
        patched(_change_format, 1, "cpu", tmp_path)


class _Archiving(Trainer):
    def init_hf_repo(self, *args, **kwargs):
        pass

    def _push_from_checkpoint(self, folder):
        shutil.move(folder, f"{self.args.output_dir}/stored")


def _archive(device, folder):
    settings = {"max_steps": 1, "push_to_hub": True}
    quiet_trainer(device, str(folder), Regression(), regression_data(), _Archiving, **settings).train()


def test_a_subclass_moves_a_checkpoint_that_is_committed(tmp_path):
    patched(_archive, 1, "cpu", tmp_path)
    assert [name for name in os.listdir(tmp_path / "stored") if "safe_" in name] == [MANIFEST]


def _last(device, folder):
    return os.path.basename(trainer_utils.get_last_checkpoint(folder))


def test_get_last_checkpoint_passes_over_only_what_is_marked_or_empty(tmp_path):
    for step, names in {1: ["a.pt"], 2: ["a.pt"], 3: ["a.pt", "safe_modules_saving.json"], 4: []}.items():
        (tmp_path / f"checkpoint-{step}").mkdir()
        for name in names:
            (tmp_path / f"checkpoint-{step}" / name).touch()
    assert patched(_last, 1, "cpu", tmp_path) == ["checkpoint-2"]


def _resume(device, folder, checkpoint=True):
    """The step that it resumed from, and the warnings."""
    warnings, steps = Warnings(), []
    trainer = quiet_trainer(device, str(folder), Regression(), regression_data(), max_steps=3, save_strategy="no")
    trainer.model.register_forward_hook(lambda *_: steps.append(1))
    trainer.train(resume_from_checkpoint=checkpoint)
    return 3 - len(steps), warnings.text


def _two_checkpoints(device, folder):
    quiet_trainer(device, str(folder), Regression(), regression_data(), max_steps=2, save_steps=1).train()


def _edit_state(folder):
    path = folder / "trainer_state.json"
    path.write_text(path.read_text().replace('"save_steps": 1', '"save_steps": 7'))


def _edit_rate(folder):
    state = torch.load(folder / "optimizer.pt")
    state["param_groups"][0]["lr"] = 1e-6
    torch.save(state, folder / "optimizer.pt")


def _average(folder):
    path = folder / "model.safetensors"
    save_file({name: weight / 2 for name, weight in load_file(path).items()}, path, {"format": "pt"})


def _convert(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    patched(_two_checkpoints, 2, "cpu", folder := tmp_path_factory.mktemp("trained"))
    return folder


@pytest.mark.parametrize("edit", [_edit_state, _edit_rate, _average, _convert])
def test_an_edit_warns_and_loads(trained, tmp_path, edit):
    run = shutil.copytree(trained, tmp_path / "run")
    edit(run / "checkpoint-2")
    for step, warnings in patched(_resume, 2, "cpu", run):
        assert step == 2 and "after the save" in warnings


def test_changed_weights_in_a_copy_count_as_damage(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run", copy_function=shutil.copy)
    _average(run / "checkpoint-2")
    with pytest.raises(RankFailure, match=r"model.safetensors differs.*SAFE_MODULES_LOAD_DAMAGED"):
        patched(_resume, 2, "cpu", run, str(run / "checkpoint-2"))


@pytest.mark.parametrize("name", ["optimizer.pt", "rng_state_1.pth"])
def test_trainer_passes_over_damage_unless_it_is_given_the_path(trained, tmp_path, name):
    run = shutil.copytree(trained, tmp_path / "run")
    decay(path := run / "checkpoint-2" / name, path.read_bytes()[:-9])
    for step, warnings in patched(_resume, 2, "cpu", run):
        assert step == 1 and f"checkpoint-2, which is damaged: {name}" in warnings
    with pytest.raises(RankFailure) as failure:
        patched(_resume, 2, "cpu", run, str(run / "checkpoint-2"))
    assert [name in error for error in failure.value.errors.values()] == [True, True]


def _series(device, folder, name, step):
    job = type("Series", (JOBS[name],), {"series": True})(device, str(folder))
    job.accelerator.project_configuration.total_limit = 2
    return job.save(step, Accident()) if step else job.load()


@pytest.mark.parametrize(("name", "file"), [("save_state", "random_states_1.pkl"), ("sharded save_state", "opt*/__1*")])
def test_load_state_passes_over_damage(tmp_path, name, file):
    for step in (1, 2):
        patched(_series, 2, "cpu", tmp_path, name, step)
    (path,) = tmp_path.glob(f"checkpoints/checkpoint_1/{file}")
    decay(path, path.read_bytes()[::-1])
    assert patched(_series, 2, "cpu", tmp_path, name, None) == [{1}, {1}]


def _rounds(device, folder):
    trainer = quiet_trainer(device, str(folder), Regression(), regression_data(), max_steps=1)
    trainer.train()
    with recorded_collectives() as names:
        trainer._save_checkpoint(trainer.model_wrapped, None)
    return names


def test_a_trainer_save_takes_three_rounds(tmp_path):
    ours, theirs = (launch(_rounds, 2, "cpu", tmp_path / launch.__name__)[1] for launch in (patched, stock))
    assert sorted(ours) == sorted(theirs + ["c10d::allreduce_"] * 3)


def _huggingface_writer(device, folder):
    for step in (1.0, 2.0):
        dcp.save({"weight": torch.full((4,), step)}, storage_writer=dcp.HuggingFaceStorageWriter(str(folder)))
    dcp.load(state := {"weight": torch.zeros(4)}, storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
    return state["weight"].tolist()


@pytest.mark.skipif(not hasattr(dcp, "HuggingFaceStorageWriter"), reason="this torch has no such writer")
def test_a_writer_that_leaves_no_metadata(tmp_path):
    assert patched(_huggingface_writer, 2, "cpu", tmp_path) == [[2.0] * 4] * 2


def _from_another_process(device, folder):
    kind = AsyncCheckpointerType.PROCESS
    dcp.async_save({"weight": torch.ones(4)}, checkpoint_id=folder, async_checkpointer_type=kind).result()


def test_async_save_patches_the_process_that_it_starts(tmp_path):
    patched(_from_another_process, 1, "cpu", tmp_path)
    assert "__0_0.distcp" in json.loads((tmp_path / "safe_modules_dcp_manifest.json").read_text())["files"]


def _on_own_disk(device, folder):
    (own := Path(folder, f"node {dist.get_rank()}")).mkdir(exist_ok=True)
    os.chdir(own)
    save(device, "trainer, same step", "run", 1)


def test_each_disk_keeps_the_checkpoint_that_all_have(tmp_path):
    """Rank 0 is killed when the other disk has committed, and again in the next save."""
    patched(_on_own_disk, 2, "cpu", tmp_path)
    for _ in range(2):
        with pytest.raises(RankFailure, match="exit code -9"):
            patched(_killed_at_the_commit, 2, "cpu", tmp_path)
        ids = [
            json.loads((tmp_path / node / "run/checkpoint-1/.safe_modules_previous" / MANIFEST).read_text())["id"]
            for node in ("node 0", "node 1")
        ]
        assert ids[0] == ids[1]


def _killed_at_the_commit(device, folder):
    def strike(event, args):
        if event == "os.remove" and str(args[0]).endswith(f"checkpoint-1/{MANIFEST}") and dist.get_rank() == 0:
            die()

    sys.addaudithook(strike)
    _on_own_disk(device, folder)


class _Slow:
    def __reduce__(self):
        dist.barrier()
        time.sleep(1)
        return int, ()


def _own_file_while_rank_0_begins(device, folder):
    job = JOBS["sharded save_state"](device, str(folder))
    job.save(1, Accident())
    torch.save(_Slow(), folder / "replay.pt") if dist.get_rank() else dist.barrier()
    job.accelerator.save_state(folder)


def test_a_file_that_another_rank_is_still_writing_stays(tmp_path):
    patched(_own_file_while_rank_0_begins, 2, "cpu", tmp_path)
    assert torch.load(tmp_path / "replay.pt", weights_only=False) == 0


def _lora(device, folder, resume=False, dies_at=None):
    def strike(event, args):
        if event == dies_at[0] and str(args[0]).endswith(dies_at[1]) and "r" not in str(args[1]):
            die()

    if dies_at:
        sys.addaudithook(strike)
    model = get_peft_model(LlamaForCausalLM(LlamaConfig(**SIZES)), LoraConfig(target_modules=["v_proj"]))
    trainer = quiet_trainer(device, str(folder), model, token_data(), max_steps=1 + resume, save_steps=1)
    return trainer.train(resume_from_checkpoint=resume).global_step


@pytest.mark.parametrize(
    "dies_at",
    [("open", "saving.json"), ("open", "trainer_state.json"), ("os.remove", "saving.json"), ("os.rmdir", "old")],
)
def test_trainer_takes_none_of_our_folders_for_an_adapter(tmp_path, dies_at):
    patched(_lora, 1, "cpu", tmp_path)
    with pytest.raises(RankFailure, match="exit code -9"):
        patched(_lora, 1, "cpu", tmp_path, False, dies_at)
    assert patched(_lora, 1, "cpu", tmp_path, True) == [2]


def test_a_backup_that_is_restored_over_a_torn_folder_is_what_loads(tmp_path):
    patched(save, 2, "cpu", "save_state", tmp_path / "backup", 1)
    patched(save, 2, "cpu", "save_state", tmp_path / "last", 2)
    with pytest.raises(RankFailure):
        patched(save, 2, "cpu", "save_state", tmp_path / "last", 3, Accident("full disk", 0, 6000))
    shutil.copytree(tmp_path / "backup", tmp_path / "last", dirs_exist_ok=True)
    assert patched(load, 2, "cpu", "save_state", tmp_path / "last") == [({1}, "")] * 2


def _export_and_save(device, folder):
    accelerator, model, _ = _accelerator()
    accelerator.save_model(model, folder)
    accelerator.save_state(folder, safe_serialization=False)
    accelerator.load_state(folder)


def _weights_by_a_hook(device, folder):
    accelerator, *_ = _accelerator()
    accelerator.register_load_state_pre_hook(lambda models, _: models.clear())
    accelerator.save_state(folder)
    (folder / "model.safetensors").unlink()
    accelerator.load_state(folder)


def _rewritten_metadata(device, folder):
    dcp.save({"old": torch.ones(2)}, checkpoint_id=folder)
    (folder / ".metadata").write_bytes(pickle.dumps(pickle.loads((folder / ".metadata").read_bytes()), 2))
    dcp.load({"old": torch.zeros(2)}, checkpoint_id=folder)


def _failing_hook_on_a_bucket(device, folder):
    MOUNTS["flat bucket"]()
    accelerator, *_ = _accelerator()
    accelerator.save_state(folder)
    accelerator.register_save_state_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        accelerator.save_state(folder)
    accelerator.load_state(folder)


@pytest.mark.parametrize("job", [_export_and_save, _weights_by_a_hook, _rewritten_metadata, _failing_hook_on_a_bucket])
def test_what_loads_unpatched_is_not_refused(tmp_path, job):
    assert patched(job, 1, "cpu", tmp_path) == [None]


def _two_nodes_on_one_disk(device, folder):
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    job = JOBS["save_state"](device, str(folder), on_each_node=True)
    job.save(1, Accident())
    dist.barrier()
    warnings = Warnings()
    return job.load(), warnings.text


def test_saves_on_each_node_may_share_a_disk(tmp_path):
    assert patched(_two_nodes_on_one_disk, 2, "cpu", tmp_path) == [({1}, "")] * 2


def test_load_state_passes_over_a_checkpoint_with_no_optimizer(tmp_path):
    for step in (1, 2):
        patched(_series, 2, "cpu", tmp_path, "save_state", step)
    (tmp_path / "checkpoints/checkpoint_1/optimizer.bin").unlink()
    assert patched(_series, 2, "cpu", tmp_path, "save_state", None) == [{1}, {1}]


def _large_optimizer(device, folder, damage):
    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(1500, 1500)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    model(torch.ones(1500)).sum().backward()
    optimizer.step()
    accelerator.save_state(folder)
    accelerator.load_state(folder)
    decay(path := folder / "optimizer.bin", damage(path.read_bytes()))
    with pytest.raises(RuntimeError, match=r"is damaged: optimizer.bin"):
        accelerator.load_state(folder)


def _flipped(content):
    return content[:100_000] + bytes([content[100_000] ^ 1]) + content[100_001:]


def _cut(content):
    return content[:-100]


@pytest.mark.parametrize("damage", [_flipped, _cut])
def test_damage_that_is_found_during_the_load_is_named(tmp_path, damage):
    patched(_large_optimizer, 1, "cpu", tmp_path, damage)


def test_a_full_disk_is_named_while_a_peer_waits_in_deepspeeds_barrier(tmp_path):
    """The ranks' store is a file, so it is out of reach too."""
    with pytest.raises(RankFailure) as failure:
        patched(save, 2, "cpu", "zero, same tag", tmp_path, 1, Accident("full disk", 0, 1000))
    assert re.search(FULL_DISK, failure.value.errors[0])
