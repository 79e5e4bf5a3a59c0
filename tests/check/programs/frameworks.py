"""accelerate, Trainer, transformers' tensor parallelism and DeepSpeed."""

import os
import types

import deepspeed
import torch
import torch.distributed as dist
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader
from transformers import LlamaForCausalLM, Qwen3ForCausalLM, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from check.programs import kit
from check.programs.kit import adam, batches, classifier, finds, healthy, language_model, rank, texts
from safe_modules.testing import enable_cpu_fsdp

EXACT = "verified: the same next 2 steps, bit for bit"


@healthy(replicas="verified")
def accelerate_accumulates_in_bfloat16():
    accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2)
    model = classifier(0.1)
    model, optimizer, data = accelerator.prepare(model, adam(model), DataLoader(kit.examples(48), 3))
    for features, labels in data:
        with accelerator.accumulate(model):
            accelerator.backward(cross_entropy(model(features), labels))
            optimizer.step()
            optimizer.zero_grad()


@finds(resume="wrong: the optimizer's state", gradients="verified", cured_by="accelerate.fsdp-optimizer-resume")
def accelerate_resumes_fsdp1():
    enable_cpu_fsdp()
    accelerator = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(state_dict_type="SHARDED_STATE_DICT"))
    model = accelerator.prepare(classifier())
    optimizer, data = accelerator.prepare(adam(model)), list(batches())
    if os.path.exists("state"):
        accelerator.load_state("state")
    else:
        kit.train(model, optimizer, data[:3])
        accelerator.save_state("state")
    kit.train(model, optimizer, data[3:])


@finds(resume="wrong: the random numbers", cured_by="")
def accelerate_resumes_inside_an_epoch():
    accelerator, model = Accelerator(cpu=True), classifier(0.1)
    model, optimizer, data = accelerator.prepare(model, adam(model), DataLoader(kit.examples(36), 3))
    if first := 3 * os.path.exists("state"):
        accelerator.load_state("state")
        data = accelerator.skip_first_batches(data, first)
    for step, batch in enumerate(data, first + 1):
        kit.train(model, optimizer, [batch])
        if step == 3:
            accelerator.save_state("state")


def with_trainer(model, rows, callbacks=None, **settings):
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "learning_rate": 0.01, "max_steps": 5}
    arguments = TrainingArguments("out", per_device_train_batch_size=2, **quiet | settings)
    trainer = Trainer(model, arguments, train_dataset=rows, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=get_last_checkpoint("out") if os.path.isdir("out") else None)


@healthy(resume=EXACT, replicas="verified")
def trainer_saves_every_500_steps_and_pushes():
    rows = [{"input_ids": row, "labels": row.masked_fill(row < 12, -100)} for row in texts(64)]
    model = language_model(LlamaForCausalLM, tie_word_embeddings=True)
    with_trainer(model, rows, gradient_accumulation_steps=2, save_steps=500, push_to_hub=True)


def plain_rows():
    return [{"input_ids": row, "labels": row} for row in texts()]


@healthy(resume="note: the script sets save_only_model")
def trainer_saves_only_the_model():
    with_trainer(language_model(LlamaForCausalLM), plain_rows(), save_only_model=True)


class NeedsALoggedLoss(TrainerCallback):
    def on_save(self, args, state, control, **kwargs):
        assert state.log_history


@healthy()
def trainer_cannot_save_early():
    with_trainer(language_model(LlamaForCausalLM), plain_rows(), [NeedsALoggedLoss()], logging_steps=5)


@healthy()
def forward_replaced_before_prepare_as_trl_does():
    accelerator, model = Accelerator(cpu=True, mixed_precision="bf16"), classifier()
    model.forward = types.MethodType(lambda self, features: nn.Sequential.forward(self, features).tanh(), model)
    model, optimizer = accelerator.prepare(model, adam(model))
    kit.train(model, optimizer, batches(1))


class TakesAnyArgument(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = classifier()

    def forward(self, features, labels, **kwargs):
        return {"loss": cross_entropy(self.body(features), labels)}


@finds(gradients="wrong: times that of the mean loss", cured_by="transformers.loss-scale")
def trainer_trusts_a_model_to_divide():
    rows = [{"features": features, "labels": label} for features, label in kit.examples(48)]
    with_trainer(TakesAnyArgument(), rows, gradient_accumulation_steps=3, max_steps=3, save_strategy="no")


def on_texts(model, data, divisor=2):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
    for index, tokens in enumerate(data.split(2)):
        (model(tokens, labels=tokens).loss / divisor).backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()


@healthy(gradients="verified: 4 parameters")
def lora_with_checkpointing():
    model = language_model(LlamaForCausalLM)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = get_peft_model(model, LoraConfig(r=2, lora_dropout=0.2, target_modules=["k_proj", "up_proj"]))
    on_texts(DDP(model.train()), texts(24)[rank() :: 2])


@finds(gradients="note: 2 times that of the mean loss, by the number of accumulation steps")
def adds_a_models_mean_losses():
    on_texts(DDP(language_model(LlamaForCausalLM)), texts(16)[rank() :: 2], divisor=1)


def split_by_its_plan(kind, dtype=torch.float32):
    if rank() == 0:
        language_model(kind).save_pretrained("base")
    dist.barrier()
    return kind.from_pretrained("base", tp_plan="auto", torch_dtype=dtype).train()


@healthy(replicas="verified")
def tensor_parallel_in_bfloat16():
    on_texts(split_by_its_plan(LlamaForCausalLM, torch.bfloat16), texts(12))


@finds(gradients="wrong: _norm.weight", replicas="verified or note", cured_by="transformers.tp-norm-gradients")
def tensor_parallel_norms():
    on_texts(split_by_its_plan(Qwen3ForCausalLM), texts(12))


def engine_for(model, stage, **config):
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config |= {"train_micro_batch_size_per_gpu": 3, "zero_allow_untested_optimizer": True}
    config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 0}
    groups = [{"params": [each for each in model.parameters() if each.dim() == dim]} for dim in (2, 1)]
    return deepspeed.initialize(model=model, optimizer=torch.optim.Adam(groups, 0.01), config=config)[0]


def with_zero(stage, dtype=torch.float32, saves=False):
    bf16 = {"enabled": dtype == torch.bfloat16}
    engine = engine_for(
        classifier(0 if saves else 0.1), stage, gradient_accumulation_steps=2, gradient_clipping=0.1, bf16=bf16
    )
    if os.path.exists("zero"):
        engine.load_checkpoint("zero")
    for index, (features, labels) in list(enumerate(batches()))[2 * engine.global_steps :]:
        engine.backward(cross_entropy(engine(features.to(dtype)).float(), labels))
        engine.step()
        if saves and index == 3:
            engine.save_checkpoint("zero")


@healthy(gradients="verified: 6 parameters", replicas="verified")
def deepspeed_without_zero():
    with_zero(0)


@healthy(gradients="verified: 6 parameters", replicas="verified", resume=EXACT, on_devices=True)
def zero1_resumes():
    with_zero(1, saves=True)


@healthy(gradients="verified: 6 parameters", on_devices=True)
def zero3_in_bfloat16():
    with_zero(3, torch.bfloat16)


@healthy(gradients="verified: 6 parameters", hang="verified: 4 steps")
def zero2_warms_up_from_a_rate_of_zero():
    engine = engine_for(classifier(), 2, scheduler={"type": "WarmupLR", "params": {"warmup_num_steps": 9}})
    for features, labels in batches(1):
        engine.backward(cross_entropy(engine(features), labels))
        engine.step()


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.head = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3)

    def forward(self, features, goes_left):
        return self.head((self.left if goes_left else self.right)(features).tanh())


@finds(gradients="wrong: that of one process", cured_by="deepspeed.zero-branches")
def zero2_ranks_take_different_branches():
    engine = engine_for(Forked(), 2)
    for features, labels in batches(1):
        engine.backward(cross_entropy(engine(features, rank() == 0), labels))
        engine.step()


if __name__ == "__main__":
    kit.main(globals())
