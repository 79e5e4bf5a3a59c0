"""A Trainer step on two ranks, with every fix on, beside stock."""

import random
import tempfile
import time

import torch
from _table import report
from _timing import ratio
from transformers import LlamaConfig, LlamaForCausalLM, TrainerCallback

import safe_modules
from safe_modules.fixes._repro.trainer import quiet_trainer
from safe_modules.testing import run_ranks

BUILDS, STEPS = 90, 5
CONFIG = LlamaConfig(vocab_size=512, hidden_size=256, intermediate_size=704, num_hidden_layers=2, num_attention_heads=4)


class Clock(TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *args, **kwargs):
        self.times.append(time.perf_counter())


def measure(folder):
    data = [{"input_ids": row, "labels": row} for row in torch.randint(512, (256, 256))]
    order, seconds = random.Random(0), {"stock": [], "patched": [], "stock again": []}
    for _ in range(BUILDS):
        for name in order.sample(list(seconds), len(seconds)):
            safe_modules.patch_all(only=None if name == "patched" else ())
            settings = {"max_steps": STEPS + 2, "gradient_accumulation_steps": 2, "save_strategy": "no"}
            extras = {"callbacks": [clock := Clock()]}
            quiet_trainer("cpu", folder, LlamaForCausalLM(CONFIG), data, extras=extras, **settings).train()
            seconds[name] += [b - a for a, b in zip(clock.times[1:], clock.times[2:], strict=False)]
    return ratio(seconds, "patched", "stock"), ratio(seconds, "stock again", "stock")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        patched, control = run_ranks(measure, 2, folder, timeout=1800)[0]
    report("Trainer step with every fix on, over unpatched", patched, 1.01)
    report("The unpatched step over itself, which shows the noise", control)
