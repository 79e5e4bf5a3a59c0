"""Fine-tune with LoRA and Trainer on two CPU ranks, kill the job during its second epoch, and resume it exactly.

`train` is an ordinary training script, apart from its first line. The rest plays the part of torchrun and of a cluster.
"""

import argparse
import os
import signal
import sys
import tempfile

import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

import safe_modules
from safe_modules.testing import RankFailure, run_ranks

LINES = [f"{a} times {b} is {a * b}." for a in range(2, 6) for b in range(2, 6)]
STEPS, SAVE_EVERY, KILLED_AFTER = 10, 3, 7


def train(name, folder, callbacks):
    safe_modules.patch_all()
    transformers.set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name, use_cache=False).float()
    model.enable_input_require_grads()
    model = get_peft_model(model, LoraConfig(r=4, lora_dropout=0.1, task_type="CAUSAL_LM"))
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=STEPS,
        save_steps=SAVE_EVERY,
        per_device_train_batch_size=2,
        learning_rate=1e-3,
        # With LoRA on several ranks, an unpatched job stops at "Expected to mark a variable ready only once".
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": True},
        report_to=[],
        disable_tqdm=True,
    )
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    examples = [{"input_ids": tokenizer(line)["input_ids"]} for line in LINES]
    trainer = Trainer(model, arguments, collator, examples, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=transformers.trainer_utils.get_last_checkpoint(folder))
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters() if parameter.requires_grad])


class LoseANode(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == KILLED_AFTER and args.process_index == 1:
            os.kill(os.getpid(), signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    name = parser.parse_args().model
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # transformers 4 loads a CPU rank's optimizer onto "cpu:0", which torch.load refuses. A GPU needs none of this.
    torch.serialization.register_package(11, lambda _: None, lambda storage, tag: storage if tag == "cpu:0" else None)

    with tempfile.TemporaryDirectory() as unbroken_folder, tempfile.TemporaryDirectory() as folder:
        unbroken = run_ranks(train, 2, name, unbroken_folder, [], timeout=900)[0]
        try:
            run_ranks(train, 2, name, folder, [LoseANode()], timeout=900)
        except RankFailure as failure:
            print(f"After step {KILLED_AFTER}, rank 1 {failure.errors[1]}")
        print(f"Resuming from {os.path.basename(transformers.trainer_utils.get_last_checkpoint(folder))}")
        resumed = run_ranks(train, 2, name, folder, [], timeout=900)[0]
    print(f"The adapter differs from an unbroken run's by {(resumed - unbroken).abs().max():g}")
    if not resumed.equal(unbroken):
        sys.exit("It should have been the same, bit for bit.")


if __name__ == "__main__":
    main()
