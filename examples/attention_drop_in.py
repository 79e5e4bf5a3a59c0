"""Shard a model's attention over two CPU ranks without `patch_all()`, train it, save it, and load it in one process.

`train` is what each rank runs under torchrun. On GPUs, give it a "cuda" mesh, and move the model and the tokens there
after the conversion: each whole attention then stays on the CPU.
"""

import argparse
import sys
import tempfile

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM, AutoTokenizer

from safe_modules.nn import TensorParallelAttention, clip_grad_norm_, full_state_dict
from safe_modules.testing import run_ranks

TEXT = "Nine query heads and three key heads do not divide among two ranks."


def load(name):
    return AutoModelForCausalLM.from_pretrained(name).float()


def train(name, tokens, folder):
    model = load(name)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in model.model.layers:
        layer.self_attn = TensorParallelAttention.from_attention(layer.self_attn, mesh)

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for step in range(3):
        loss = model(tokens, labels=tokens).loss  # Every rank gets the same batch.
        loss.backward()
        norm = clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"Step {step}: loss {loss:.3f}, gradient norm {norm:.2f}", flush=True)

    weights = full_state_dict(model)  # On every rank.
    if dist.get_rank() == 0:
        model.save_pretrained(folder, state_dict=weights)
    return model(tokens).logits.detach()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    name = parser.parse_args().model
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")["input_ids"]
    with tempfile.TemporaryDirectory() as folder:
        sharded = run_ranks(train, 2, name, tokens, folder, timeout=900)[0]
        gap = (load(folder)(tokens).logits - sharded).abs().max().item()
    print(f"Loaded in one process, the logits differ from the two ranks' by {gap:.1e}")
    if gap > 1e-3:
        sys.exit("They should have been the same, to rounding.")


if __name__ == "__main__":
    main()
