"""ZeRO-3's saves that would be empty, and its loads that would fail or do nothing."""

import os

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.runtime.zero.utils import ZeRORuntimeException
from safetensors.torch import load_file

from safe_modules.fixes._repro import Warnings
from safe_modules.fixes._repro.branching import Towers
from safe_modules.fixes._repro.trainer import quiet_trainer
from safe_modules.fixes.zero.repro.deepspeed import save_or_load
from safe_modules.fixes.zero.repro.jobs import start_deepspeed
from safe_modules.fixes.zero.repro.peft import with_adapter
from safe_modules.fixes.zero.repro.towers import TowersJob, gathered_weights, initialize, run
from safe_modules.fixes.zero.repro.transformers import tiny_llama
from safe_modules.testing import RankFailure, enable_cpu_fsdp
from scenarios import fired, patched, stock

STAGE_3 = TowersJob({"stage": 3}, [])
MODELS = pytest.mark.parametrize("build", [tiny_llama, with_adapter], ids=["model", "adapter"])


def _saved(folder):
    files = sorted(folder.rglob("*.safetensors"))
    return {name: tensor.tolist() for file in files for name, tensor in load_file(file).items()}


def _save(device, build, folder, how):
    torch.manual_seed(0)
    model = build()
    whole = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    initialize(model, STAGE_3)
    with deepspeed.zero.GatheredParameters(list(model.parameters()), enabled=how == "gathered"):
        if dist.get_rank() == 0 or how != "partitioned, on rank 0":
            given = whole if how == "with a state dict" and dist.get_rank() == 0 else None
            model.save_pretrained(folder, is_main_process=dist.get_rank() == 0, state_dict=given)
    return fired()


def _gather_and_save_for_the_config(device, build, folder):
    """As OpenRLHF does, before it replaces the weights' file."""
    engine, warnings = initialize(build(), STAGE_3), Warnings()
    gathered_weights(engine.module)
    if dist.get_rank() == 0:
        engine.module.save_pretrained(folder)
    return warnings.text


def _save_the_config_beside_the_shards(device, folder):
    engine, warnings = initialize(tiny_llama(), STAGE_3), Warnings()
    engine.save_checkpoint(str(folder))
    if dist.get_rank() == 0:
        engine.module.save_pretrained(folder)
    return warnings.text


def _save_through_a_function(device, folder):
    model = tiny_llama()
    whole = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    initialize(model, STAGE_3)
    given, save = (whole, torch.save) if dist.get_rank() == 0 else (None, lambda *_: None)
    model.save_pretrained(folder, state_dict=given, save_function=save, safe_serialization=False)
    return fired()


def _save_with_trainer(device, build, folder, gathers):
    torch.manual_seed(0)
    start_deepspeed()
    if device == "cpu":
        enable_cpu_fsdp()
    zero = {"stage": 3, "reduce_bucket_size": 10_000, "stage3_gather_16bit_weights_on_model_save": gathers}
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": "auto", "zero_optimization": zero}
    data = [{"input_ids": row, "labels": row} for row in torch.arange(16).view(4, 4)]
    settings = {"deepspeed": config, "use_cpu": False, "optim": "adamw_torch", "save_steps": 1, "max_steps": 1}
    trainer = quiet_trainer(device, folder, build(), data, **settings)
    trainer.train()
    trainer.save_model(os.path.join(folder, "final"))
    return set(fired()) - {"deepspeed.empty-group-schedule"}


def _train_and_save(device, folder):
    job = TowersJob({"stage": 3}, [["abc"] * dist.get_world_size()] * 2)
    weights = run(engine := initialize(Towers(), job), job)
    engine.save_checkpoint(folder)
    return weights


def _load_weights_and_step(device, folder):
    """The step has no gradient, so it writes the master copy over the model, and changes nothing else."""
    engine = initialize(Towers(), STAGE_3)
    engine.load_checkpoint(folder, load_module_only=True)
    loaded = gathered_weights(engine.module)
    engine.backward(engine(0, 0, "abc") * 0)
    engine.step()
    return loaded, gathered_weights(engine.module)


def _load_without_shards(device, folder):
    warnings = Warnings()
    try:
        initialize(Towers(), STAGE_3).load_checkpoint(folder, load_module_only=True)
    except ZeRORuntimeException:
        return "raises", warnings.text
    return "returns", warnings.text


class TestZeroSaves:
    @MODELS
    @pytest.mark.parametrize("how", ["partitioned", "partitioned, on rank 0"])
    def test_an_empty_save_is_refused_and_the_older_one_stays(self, device, tmp_path, build, how):
        stock(_save, 2, device, build, tmp_path, "gathered")
        older = _saved(tmp_path)
        with pytest.raises(RankFailure) as failure:
            patched(_save, 2, device, build, tmp_path, how)
        assert "GatheredParameters" in failure.value.errors[0] and _saved(tmp_path) == older != {}

    @MODELS
    @pytest.mark.parametrize("how", ["gathered", "with a state dict"])
    def test_a_whole_save_is_as_before(self, device, tmp_path, build, how):
        stock(
            _save, 2, device, build, tmp_path / "stock", "gathered"
        )  # With a state dict, transformers 4's ranks race.
        assert patched(_save, 2, device, build, tmp_path / "patched", how)[0] == {}
        assert _saved(tmp_path / "patched") == _saved(tmp_path / "stock") != {}

    @MODELS
    def test_a_script_with_copies_of_its_own_is_only_warned(self, device, tmp_path, build):
        warnings, _ = patched(_gather_and_save_for_the_config, 2, device, build, tmp_path)
        assert warnings.count("Unless you replace that file") == 1 and list(tmp_path.glob("*config.json"))

    def test_so_is_one_that_saves_beside_zeros_own_checkpoint(self, device, tmp_path):
        assert "is writing empty tensors" in patched(_save_the_config_beside_the_shards, 2, device, tmp_path)[0]

    def test_a_rank_whose_save_function_writes_nothing_is_not_refused(self, device, tmp_path):
        assert patched(_save_through_a_function, 2, device, tmp_path) == [{}, {}]

    @MODELS
    @pytest.mark.parametrize("gathers", [False, True], ids=["not gathering", "gathering"])
    def test_trainers_own_saves_go_through(self, device, tmp_path, build, gathers):
        assert patched(_save_with_trainer, 2, device, build, tmp_path, gathers) == [set(), set()]
        assert all(_saved(tmp_path / "final").values())
        assert _saved(tmp_path / "final") or (not gathers and list(tmp_path.glob("final/*/*optim_states.pt")))

    @pytest.mark.parametrize("world_size", [1, 3])
    def test_another_world_size_is_named_on_every_rank(self, device, tmp_path, world_size):
        stock(save_or_load, 2, device, tmp_path, False)
        with pytest.raises(RankFailure) as failure:
            patched(save_or_load, world_size, device, tmp_path, True)
        errors = failure.value.errors.values()
        assert ["world size 2" in each and "ds_to_universal" in each for each in errors] == [True] * world_size

    def test_the_same_world_size_loads(self, device, tmp_path):
        stock(save_or_load, 2, device, tmp_path, False)
        assert patched(save_or_load, 2, device, tmp_path, True) == [None, None]

    # Later releases load them at the same world size, and refuse another.
    @pytest.mark.parametrize("saved_by", [2, 3] if deepspeed.__version__.startswith("0.17.") else [2])
    def test_load_module_only_loads_the_weights_for_good(self, device, tmp_path, saved_by):
        saved = stock(_train_and_save, saved_by, device, tmp_path)[0]
        for loaded, stepped in patched(_load_weights_and_step, 2, device, tmp_path):
            assert torch.equal(loaded, saved) and torch.equal(stepped, saved)

    def test_load_module_only_with_no_shards_ends_as_before_but_never_in_silence(self, device, tmp_path):
        stock(_train_and_save, 2, device, tmp_path)
        for shard in list(tmp_path.rglob("*optim_states.pt")):
            shard.unlink()
        ending, warnings = patched(_load_without_shards, 2, device, tmp_path)[0]
        assert ending == stock(_load_without_shards, 2, device, tmp_path)[0][0]
        assert ending == "raises" or "no trainable weight was loaded" in warnings
