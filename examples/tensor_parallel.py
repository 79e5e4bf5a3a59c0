"""Run SmolLM2-135M-Instruct, whose 9 query and 3 key heads do not split over two ranks, on two CPU ranks."""

import argparse
import sys
import warnings

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

import safe_modules
from safe_modules.testing import RankFailure, run_ranks

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def answer(prompt, patch, options):
    if patch:
        safe_modules.patch_all()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, torch_dtype=torch.float32, **options)
    chat = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    output = model.generate(
        **inputs, max_new_tokens=24, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    return tokenizer.decode(output.sequences[0, -len(output.logits) :], skip_special_tokens=True), torch.cat(
        output.logits
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    prompt = parser.parse_args().prompt
    warnings.simplefilter("ignore", FutureWarning)  # `tp_plan` is deprecated, but works on every release.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    expected, expected_logits = run_ranks(answer, 1, prompt, False, {}, timeout=900)[0]
    print(f"One process: {expected}")
    try:
        print(f"Two ranks, unpatched: {run_ranks(answer, 2, prompt, False, {'tp_plan': 'auto'})[0][0]}")
    except RankFailure as failure:
        print(f"Two ranks, unpatched: {next(iter(failure.errors.values()))}")
    text, logits = run_ranks(answer, 2, prompt, True, {"tp_plan": "auto"})[0]
    print(f"Two ranks, patched: {text}")
    if text != expected:
        sys.exit("The patched answer should have equalled one process's.")
    gap, largest = (logits - expected_logits).abs().max(), expected_logits.abs().max()
    print(f"Logits, which reach {largest:.0f}, differ by up to {gap:.1e}")


if __name__ == "__main__":
    main()
