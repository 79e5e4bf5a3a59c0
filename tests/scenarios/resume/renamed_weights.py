"""Trainer's resume and best model, for models whose names on disk differ from those in memory."""

import pytest
import safetensors.torch
import torch
import transformers as hf

from safe_modules.fixes._repro.trainer import SIZES, quiet_trainer, token_data, weights
from safe_modules.fixes.resume.repro import peft as resume_repros
from safe_modules.testing import RankFailure
from scenarios import fired, patched, stock

TEXT = {**SIZES, "num_key_value_heads": 2, "head_dim": 8}
VISION = {**SIZES, "image_size": 8, "patch_size": 4}
MODELS = {
    "llama": (hf.LlamaForCausalLM, {**TEXT, "tie_word_embeddings": True}),
    "mixtral": (hf.MixtralForCausalLM, {**TEXT, "num_local_experts": 12}),  # Expert 10 sorts before expert 2.
    "qwen3_moe": (hf.Qwen3MoeForCausalLM, {**TEXT, "num_experts": 4, "num_experts_per_tok": 2}),
    "gemma3": (
        hf.Gemma3ForConditionalGeneration,
        {"text_config": TEXT, "vision_config": VISION, "mm_tokens_per_image": 4},
    ),
    "vit": (hf.ViTForImageClassification, VISION),
}


class _SmallShards(hf.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        self.model.save_pretrained(output_dir, max_shard_size="6KB")


class _Snapshots(hf.TrainerCallback, dict):
    def on_step_end(self, args, state, control, model, **kwargs):
        self[state.global_step] = weights(model)


def _train(device, name, folder, resume=None, kind=hf.Trainer):
    model_class, config = MODELS[name]
    torch.manual_seed(0)
    if not resume:
        model_class(model_class.config_class(**config)).save_pretrained(folder / "base")
    data = token_data()[:8]
    if name == "vit":
        data = [{"pixel_values": torch.full((3, 8, 8), n / 8), "labels": n % 2} for n in range(8)]
    settings = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.01, "ddp_find_unused_parameters": True}
    settings |= {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": not resume}
    settings |= {"metric_for_best_model": "earliness"}
    extras = {"eval_dataset": data[:2], "callbacks": [snapshots := _Snapshots()]}
    extras["compute_metrics"] = lambda _: {"earliness": -len(snapshots)}
    trainer = quiet_trainer(
        device, folder, model_class.from_pretrained(folder / "base"), data, kind, extras, **settings
    )
    trainer.train(resume_from_checkpoint=resume)
    return weights(trainer.model), dict(snapshots), fired()


class TestResumeWeights:
    @pytest.mark.parametrize(("name", "kind"), [*((name, hf.Trainer) for name in MODELS), ("mixtral", _SmallShards)])
    def test_resume_and_best_model(self, device, tmp_path, name, kind):
        best, at_step, interventions = patched(_train, 1, device, name, tmp_path, None, kind)[0]
        assert torch.equal(best, at_step[2]) and not torch.equal(best, at_step[4])
        resumed = patched(_train, 1, device, name, tmp_path, str(tmp_path / "checkpoint-2"))[0][0]
        assert torch.equal(resumed, at_step[4])
        assert name != "llama" or not interventions

    def test_a_weight_that_finds_no_place_is_an_error(self, device, tmp_path):
        stock(_train, 1, device, "llama", tmp_path)
        path = tmp_path / "checkpoint-2" / "model.safetensors"
        saved = safetensors.torch.load_file(path)
        safetensors.torch.save_file({key.replace("up_proj", "lift"): value for key, value in saved.items()}, path)
        with pytest.raises(RankFailure, match=r"not restored: model.layers.0.mlp.up_proj.weight\n  not used: .*lift"):
            patched(_train, 1, device, "llama", tmp_path, str(path.parent))

    def test_lora_with_dropout_under_fsdp1(self, device, tmp_path):
        lora = {"r": 3, "lora_dropout": 0.1}
        unbroken, resumed = (patched(resume_repros.train, 2, device, tmp_path, r, lora) for r in (False, True))
        assert torch.equal(torch.cat(resumed), torch.cat(unbroken))
