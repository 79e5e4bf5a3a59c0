"""Trainer saves an adapter with `modules_to_save` under FSDP1."""

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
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


class TestModulesToSave:
    def test_the_file_is_that_of_ddp(self, device, tmp_path):
        stock(_train_and_save, 2, device, tmp_path / "ddp", False)
        patched(_train_and_save, 2, device, tmp_path / "fsdp", True)
        expected, saved = (load_file(tmp_path / each / "adapter_model.safetensors") for each in ("ddp", "fsdp"))
        assert "base_model.model.lm_head.weight" in saved
        torch.testing.assert_close(saved, expected)
