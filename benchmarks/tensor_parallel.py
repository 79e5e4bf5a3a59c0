"""A Llama with one key head on two ranks, beside the nearest even split and beside DeepSpeed's AutoTP.

Targets: a step takes at most 1.15 times the even split's, and prefill less than AutoTP's.
"""

import os
import tempfile
import timeit

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
from _table import report
from _timing import interleaved, ratio
from torch.profiler import profile
from transformers import AutoModelForCausalLM, LlamaConfig

import safe_modules
from safe_modules.nn import plan_heads
from safe_modules.testing import run_ranks

LAYERS, NEW_TOKENS = 4, 32
PROMPT = torch.randint(512, (1, 1024), generator=torch.Generator().manual_seed(0))


def collectives_per_layer(step):
    with profile() as profiler:
        step()
    return sum(event.name.startswith("c10d::alltoall") for event in profiler.events()) / LAYERS


def measure(folder):
    safe_modules.patch_all()
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Both sides talk over gloo.
    models = {
        name: AutoModelForCausalLM.from_pretrained(f"{folder}/{name}", tp_plan="auto") for name in ("even", "one")
    }
    whole = AutoModelForCausalLM.from_pretrained(f"{folder}/one")
    expected = whole(PROMPT[:, :8]).logits
    autotp = deepspeed.init_inference(whole, tensor_parallel={"tp_size": 2}, dtype=torch.float32).module
    for model in (autotp, models["one"]):
        torch.testing.assert_close(model(PROMPT[:, :8], use_cache=False).logits, expected, atol=1e-4, rtol=0)

    def train(model):
        return lambda: (model(PROMPT, labels=PROMPT).loss.backward(), model.zero_grad())

    def prefill(model):
        return torch.no_grad()(lambda: model(PROMPT, use_cache=False))

    def decode(model):
        return lambda: model.generate(
            PROMPT[:, :4], min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False
        )

    steps = interleaved({name: train(model) for name, model in models.items()}, rounds=9)
    prefills = interleaved({"one": prefill(models["one"]), "autotp": prefill(autotp)}, rounds=9)
    decodes = interleaved({name: decode(model) for name, model in models.items()}, rounds=9)
    exchanges = {name: collectives_per_layer(train(model)) for name, model in models.items()}
    return [
        ("Training step with one key head, over the even split with two", ratio(steps, "one", "even"), 1.15),
        ("Its prefill, over DeepSpeed AutoTP's", ratio(prefills, "one", "autotp"), "under 1"),
        ("Its decoding, over the even split's", ratio(decodes, "one", "even")),
        ("Exchanges per layer in a step, and the even split's", f"{exchanges['one']:g}, {exchanges['even']:g}"),
        (f"Exchanges per layer in {NEW_TOKENS} tokens", f"{collectives_per_layer(decode(models['one'])):g}"),
    ]


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        for name, kv_heads in {"even": 2, "one": 1}.items():
            sizes = {"vocab_size": 512, "hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": LAYERS}
            config = LlamaConfig(num_attention_heads=16, num_key_value_heads=kv_heads, pad_token_id=0, **sizes)
            AutoModelForCausalLM.from_config(config).save_pretrained(f"{folder}/{name}")
        for row in run_ranks(measure, 2, folder, timeout=900)[0]:
            report(*row)
    report(
        "Planning 256 heads on 128 ranks", f"{timeit.timeit(lambda: plan_heads(256, 8, 128), number=100) * 10:.1f} ms"
    )
