"""Jobs whose saves work unpatched, on tight disks, beside other files, and with alarms and edits of their own."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from safetensors.torch import load_file, save_file
from transformers import TrainerCallback

import safe_modules
from safe_modules._check import isolation
from safe_modules.fixes._repro import Warnings
from safe_modules.fixes._repro.trainer import Regression, quiet_trainer, regression_data
from safe_modules.fixes.saves._survey import judge
from safe_modules.fixes.saves.repro import die
from safe_modules.testing import RankFailure, run_ranks
from scenarios import patched, stock
from scenarios.saves.accidents import FILE_OPERATIONS, MOUNTS

MEGABYTE = 250_000  # Elements.


def _prepared(width=4, **project):
    accelerator = Accelerator(cpu=True, project_config=ProjectConfiguration(**project))
    accelerator.prepare(model := torch.nn.Linear(width, width))
    return accelerator, model


def _save_three_times(folder, how):
    """Returns the number of the save that loads."""
    series = {"project_dir": folder, "automatic_checkpoint_naming": True, "total_limit": int(how[-1:] == "2") + 1}
    accelerator, model = _prepared(500 if how != "limit 2" else 400, **series if "limit" in how else {})
    path = None if "limit" in how else folder / "last"
    for step in range(3):
        model.bias.data.fill_(step)
        if how == "growing file":
            torch.save({"bias": model.bias, "more": torch.ones(MEGABYTE * (2 + 5 * step) // 10)}, path)
        elif how == "file":
            torch.save(model.state_dict(), path)
        elif how == "dcp":
            dcp.save(model.state_dict(), checkpoint_id=path, no_dist=True)
        else:
            accelerator.save_state(path, safe_serialization=False)
    if "file" in how:
        return torch.load(path)["bias"][0].item()
    model.bias.data.zero_()
    dcp.load(model.state_dict(), checkpoint_id=path, no_dist=True) if how == "dcp" else accelerator.load_state(path)
    return model.bias[0].item()


def _on_a_small_disk(folder, how):
    safe_modules.patch_all(strict=True)
    if child := os.fork():  # A new user namespace takes a process with one thread.
        return os.waitpid(child, 0)[1], (folder / "outcome").read_text()
    try:
        isolation._unshare()
        (small := folder / "small").mkdir()
        isolation._mount("tmpfs", small, "tmpfs", options="size=1600k")
        warnings = Warnings()
        (folder / "outcome").write_text(f"{_save_three_times(small, how)} {warnings.text.count('no room')}")
    except BaseException as error:
        (folder / "outcome").write_text(repr(error))
    os._exit(0)


@pytest.mark.parametrize("how", ["file", "growing file", "dcp", "save_state", "limit 1", "limit 2"])
def test_a_disk_with_no_room_for_one_more_checkpoint(tmp_path, how):
    assert run_ranks(_on_a_small_disk, 1, tmp_path, how, backend=None) == [(0, f"2.0 {int(how != 'limit 2')}")]


def _names_over_five_saves(device, folder):
    seen = set()
    for step in range(5):
        dcp.save({f"weight {n}": torch.full((4,), step) for n in range(2)}, checkpoint_id=folder)
        seen |= (shards := {path.name for path in folder.glob("*.distcp")})
        torch.distributed.barrier()
    dcp.load(state := {"weight 1": torch.full((4,), 0)}, checkpoint_id=folder)
    return len(shards), len(seen), state["weight 1"][0].item()


def test_an_overwritten_distributed_checkpoint_uses_two_names_for_each_shard(tmp_path):
    assert patched(_names_over_five_saves, 2, "cpu", tmp_path) == [(2, 4, 4)] * 2


def _halve(path, through=None):
    save_file({name: each / 2 for name, each in load_file(path).items()}, through or path, {"format": "pt"})
    if through:
        os.replace(through, path)


class _Averaging(TrainerCallback):
    def on_save(self, args, state, control, **kwargs):
        path = Path(args.output_dir, f"checkpoint-{state.global_step}", "model.safetensors")
        _halve(path, through=path.with_name("averaged"))


def _edit_and_copy(device, folder, editor):
    def copy():
        return shutil.copytree(folder / "here", folder / "there", copy_function=shutil.copy)

    if editor == "callback":
        settings = {"max_steps": 1, "save_steps": 1}
        trainer = quiet_trainer(device, str(folder / "here"), Regression(), regression_data(), **settings)
        trainer.add_callback(_Averaging())
        trainer.train()
        trainer.train(resume_from_checkpoint=str(copy() / "checkpoint-1"))
        return
    accelerator, _ = _prepared(4 if editor == "script" else 1100)
    accelerator.save_state(folder / "here")
    if editor == "another job":
        accelerator.save_state(folder / "elsewhere")
    _halve(folder / "here" / "model.safetensors")
    accelerator.load_state(copy())


@pytest.mark.parametrize("editor", ["callback", "script", "another job"])
def test_edited_weights_load_from_a_copy(tmp_path, editor):
    patched(_edit_and_copy, 1, "cpu", tmp_path, editor)


def _rewritten_within_a_tick(device, folder):
    """As by another rank, on a disk whose clock has not moved on."""
    accelerator, _ = _prepared(project_dir=folder, automatic_checkpoint_naming=True)
    accelerator.register_save_state_pre_hook(lambda models, weights, out: torch.save(1, f"{out}/scaler.pt"))
    path, opened = folder / "checkpoints/checkpoint_0/scaler.pt", []

    def rewrite_once_it_is_hashed(event, args):
        if event == "open" and str(args[0]).endswith("model.safetensors") and path.exists() and not opened:
            opened.append(before := path.stat())
            torch.save(2, other := folder / "scaler.pt")
            path.write_bytes(other.read_bytes())
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    sys.addaudithook(rewrite_once_it_is_hashed)
    accelerator.save_state()
    return torch.load(path), judge(path.parent).findings


def test_a_small_file_that_changes_and_keeps_its_time_is_hashed_again(tmp_path):
    assert patched(_rewritten_within_a_tick, 1, "cpu", tmp_path) == [(2, ())]


def _alarms_that_are_lost(device, folder, kind):
    """One save for each of its file operations, with an alarm at that one."""
    accelerator, _ = _prepared()
    countdown, lost = [-1], []

    def time_is_up(*_):
        raise kind("time is up")

    def count(event, args):
        if event in FILE_OPERATIONS and not str(args[0]).endswith((".py", ".pyc")):
            countdown[0] -= 1
            if countdown[0] == 0:
                countdown.append((event, args[0]))
                signal.raise_signal(signal.SIGALRM)

    signal.signal(signal.SIGALRM, time_is_up)
    sys.addaudithook(count)
    for operation in range(1, 1000):
        countdown[:] = [-1]
        accelerator.save_state(folder, safe_serialization=False)
        countdown[:] = [operation]
        try:
            accelerator.save_state(folder, safe_serialization=False)
        except kind:
            continue
        if countdown[0] > 0:
            countdown[0] = -1
            return operation > 20, lost
        # `makedirs(exist_ok=True)` and its like swallow it, in the libraries too.
        lost += [each for each in countdown[1:] if each[0] != "os.mkdir"]


@pytest.mark.parametrize("kind", [TimeoutError, RuntimeError])
def test_an_error_that_a_signal_handler_raises_reaches_the_script(tmp_path, kind):
    assert patched(_alarms_that_are_lost, 1, "cpu", tmp_path, kind) == [(True, [])]


def _operations_beside_samples(device, folder, counts):
    accelerator, _ = _prepared()
    operations, found = [], []
    sys.addaudithook(lambda event, _: event in FILE_OPERATIONS and operations.append(event))
    accelerator.register_save_state_pre_hook(lambda *_: (folder / "step.txt").write_text("1"))
    accelerator.save_state(folder)
    for count in counts:
        for number in range(count):
            (folder / f"log_{number}.txt").touch()
            (folder / f"samples_{number}").mkdir(exist_ok=True)
            (folder / f"samples_{number}" / "0.png").touch()
        operations.clear()
        accelerator.save_state(folder)
        found.append(len(operations))
    kept = []
    accelerator.register_save_state_pre_hook(lambda *_: kept.extend(os.listdir(folder / ".safe_modules_previous")))
    accelerator.save_state(folder)
    return found, "step.txt" in kept


def test_a_save_does_no_more_work_as_samples_pile_up_beside_it(tmp_path):
    (((few, many), keeps_the_hooks_file),) = patched(_operations_beside_samples, 1, "cpu", tmp_path, (300, 900))
    assert many < 1.1 * few and keeps_the_hooks_file


def _on_a_bucket(device, folder, fate):
    MOUNTS["flat bucket"]()
    accelerator, model = _prepared()
    if fate == "loads":
        accelerator.load_state(folder)
        return model.bias[0].item()
    model.bias.data.fill_(1)
    if fate == "is killed":
        accelerator.register_save_state_pre_hook(lambda *_: die())
    accelerator.save_state(folder)


def test_a_kill_before_the_first_write_leaves_a_checkpoint_that_could_not_be_set_aside(tmp_path):
    patched(_on_a_bucket, 1, "cpu", tmp_path, "saves")
    with pytest.raises(RankFailure, match="exit code -9"):
        patched(_on_a_bucket, 1, "cpu", tmp_path, "is killed")
    assert patched(_on_a_bucket, 1, "cpu", tmp_path, "loads") == [1]


def _series(device, folder, limit, numbers, beside):
    """`None` leaves the number to accelerate."""
    accelerator, model = _prepared(project_dir=folder, automatic_checkpoint_naming=True, total_limit=limit)
    if beside:
        accelerator.save_model(model, folder / "checkpoints" / beside)
    for number in numbers:
        if number is not None:
            accelerator.project_configuration.iteration = number
        accelerator.save_state()
    return sorted(os.listdir(folder / "checkpoints"))


@pytest.mark.parametrize(
    "habit", [(1, [0, 0, 0], None), (2, [100, 200, 150], None), (3, [None, None], "step_1000")], ids=str
)
def test_a_series_keeps_the_scripts_numbers(tmp_path, habit):
    assert patched(_series, 1, "cpu", tmp_path / "a", *habit) == stock(_series, 1, "cpu", tmp_path / "b", *habit)


@pytest.mark.parametrize(("limit", "kept"), [(1, ["checkpoint_0"]), (2, ["checkpoint_2", "checkpoint_3"])])
def test_a_new_run_in_the_same_folder_does_not_count_as_the_oldest(tmp_path, limit, kept):
    patched(_series, 1, "cpu", tmp_path, limit, [None] * 3, None)
    assert patched(_series, 1, "cpu", tmp_path, limit, [None], None) == [kept]


def _errors_of_loads(device, folder):
    accelerator, model = _prepared(project_dir=folder, automatic_checkpoint_naming=True)
    accelerator.prepare(torch.optim.SGD(model.parameters()))
    (folder / "checkpoints").mkdir()
    with pytest.raises(IndexError):
        accelerator.load_state()
    saved, weight = Path(accelerator.save_state()), model.weight.tolist()
    (saved / "optimizer.bin").unlink()
    model.reset_parameters()
    with pytest.raises(FileNotFoundError, match=r"optimizer\.bin"):
        accelerator.load_state(saved)
    return model.weight.tolist() == weight


def test_scripts_can_catch_accelerates_own_errors(tmp_path):
    assert patched(_errors_of_loads, 1, "cpu", tmp_path) == [True]


def _then_without_collectives(device, folder):
    for value, options in ((1.0, {}), (2.0, {}), (7.0, {"use_collectives": False})):
        dcp.save({"weight": torch.full((3,), value)}, checkpoint_id=folder, **options)
    torch.distributed.barrier()
    dcp.load(state := {"weight": torch.zeros(3)}, checkpoint_id=folder)
    return state["weight"].tolist()


@pytest.mark.skipif(torch.__version__ < "2.9", reason="this torch has no such save")
def test_a_save_with_no_collectives_replaces_an_ordinary_one(tmp_path):
    assert patched(_then_without_collectives, 2, "cpu", tmp_path) == [[7.0] * 3] * 2


_WITHOUT_XXHASH = """
import sys
sys.modules.update(dict.fromkeys(["xxhash", "datasets", "deepspeed", "peft", "torchao"]))
import safe_modules; safe_modules.patch_all()
import torch, transformers
sizes = dict(vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
data = [{"input_ids": torch.arange(6), "labels": torch.arange(6)}] * 8
settings = transformers.TrainingArguments("out", use_cpu=True, max_steps=1, eval_strategy="epoch", report_to=[])
transformers.Trainer(model, settings, train_dataset=data, eval_dataset=data).train()
print(*(entry.id for entry in safe_modules.status() if entry.state == "incompatible"))
"""


@pytest.mark.slow
def test_an_install_without_xxhash_trains_and_saves_as_it_does_unpatched(python, tmp_path):
    done = python(_WITHOUT_XXHASH)
    off = set(done.stdout.splitlines()[-1].split())
    assert "transformers.torn-checkpoint" in off and all("torn-" in each for each in off)
    assert "xxhash is not installed" in done.stderr and (tmp_path / "out/checkpoint-1/model.safetensors").exists()
