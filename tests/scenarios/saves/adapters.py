"""Trainer saves an adapter with `modules_to_save` under FSDP1."""

import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file
from torch.distributed.fsdp import FullStateDictConfig, FullyShardedDataParallel, StateDictType
from transformers import LlamaConfig, LlamaForCausalLM

from safe_modules.fixes._repro.trainer import SIZES, fsdp_settings, quiet_trainer, token_data
from scenarios import patched, stock


def _train_and_save(device, folder, is_sharded):
    torch.manual_seed(0)
    lora = LoraConfig(target_modules=["v_proj"], modules_to_save=["lm_head"])
    model = get_peft_model(LlamaForCausalLM(LlamaConfig(**SIZES)), lora)
    settings = fsdp_settings(device, 1, "FULL_STATE_DICT") if is_sharded else {}
    settings |= {"max_steps": 2, "save_strategy": "no", "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}
    trainer = quiet_trainer(device, folder, model, token_data(), **settings)
    trainer.train()
    trainer.save_model(folder)


def _all_ranks_ask_and_one_has_the_state(device):
    torch.manual_seed(0)
    layers = torch.nn.ModuleDict({"body": torch.nn.Linear(4, 4), "head": torch.nn.Linear(4, 2)}).to(device)
    model = get_peft_model(layers, LoraConfig(target_modules=["body"], modules_to_save=["head"]))
    copies, options = model.base_model.model.head.modules_to_save, {"device_id": layers.body.weight.device}
    copies.default = FullyShardedDataParallel(copies.default, use_orig_params=True, **options)
    sharded = FullyShardedDataParallel(model, use_orig_params=True, **options)
    with sharded.state_dict_type(sharded, StateDictType.FULL_STATE_DICT, FullStateDictConfig(rank0_only=True)):
        saved = get_peft_model_state_dict(model, sharded.state_dict())
    return {name: tuple(value.shape) for name, value in saved.items()}


def _save_from_a_part_of_the_state(device, use_orig_params, left_out):
    head = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.BatchNorm1d(2))
    head.register_buffer("cache", torch.ones(1), persistent=False)
    layers = torch.nn.ModuleDict({"body": torch.nn.Linear(4, 4), "head": head}).to(device)
    model = get_peft_model(layers, LoraConfig(target_modules=["body"], modules_to_save=["head"]))
    expected, state = get_peft_model_state_dict(model), model.state_dict()
    copies = model.base_model.model.head.modules_to_save
    options = {"device_id": layers.body.weight.device, "use_orig_params": use_orig_params}
    copies.default = FullyShardedDataParallel(copies.default, **options)
    saved = get_peft_model_state_dict(model, {name: value for name, value in state.items() if left_out not in name})
    return sorted(saved), sorted(expected)


class TestModulesToSave:
    @pytest.mark.parametrize("use_orig_params", [False, True])
    def test_buffers_that_the_given_state_lacks_are_saved(self, device, use_orig_params):
        saved, expected = patched(_save_from_a_part_of_the_state, 2, device, use_orig_params, "running")[0]
        assert saved == expected and "base_model.model.head.1.running_mean" in saved

    @pytest.mark.parametrize("use_orig_params", [False, True])
    def test_a_parameter_that_it_lacks_is_named(self, device, use_orig_params):
        with pytest.raises(Exception, match=r"lacks modules_to_save\.default\.0\.bias"):
            patched(_save_from_a_part_of_the_state, 2, device, use_orig_params, "0.bias")

    def test_all_ranks_may_ask_when_rank_0_alone_has_the_state(self, device):
        first, second = patched(_all_ranks_ask_and_one_has_the_state, 2, device)
        assert first["base_model.model.head.weight"] == (2, 4) and not second

    def test_the_file_is_that_of_ddp(self, device, tmp_path):
        stock(_train_and_save, 2, device, tmp_path / "ddp", False)
        patched(_train_and_save, 2, device, tmp_path / "fsdp", True)
        expected, saved = (load_file(tmp_path / each / "adapter_model.safetensors") for each in ("ddp", "fsdp"))
        assert "base_model.model.lm_head.weight" in saved
        torch.testing.assert_close(saved, expected)
