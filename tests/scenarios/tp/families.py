"""Loads a tiny model of each family with `tp_plan="auto"`, and compares it with one process."""

import re
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from safe_modules.fixes._repro.ranks import whole
from safe_modules.nn import HeadSplitError

TOKENS = torch.randint(3, 64, (2, 2, 6), generator=torch.Generator().manual_seed(0))


def _documented_verdicts():
    manual = (Path(__file__).parents[3] / "docs" / "tensor-parallelism.md").read_text()
    column = 2 if transformers.__version__.startswith("4.") else 1
    rows = re.findall(r"^\| ([a-z0-9_]+) \| (.+) \| (.+) \|$", manual, re.MULTILINE)
    assert len(rows) >= 15
    return {row[0]: row[column] for row in rows if row[column] != "no plan"}


FAMILIES = _documented_verdicts()


def tiny_config(family, heads, kv_heads, **overrides):
    defaults = AutoConfig.for_model(family).to_dict()
    small = {
        "vocab_size": 64,
        "hidden_size": 8 * heads,
        "intermediate_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 8,
        "initializer_range": 0.2,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": None,
        "moe_intermediate_size": 12,
        "shared_expert_intermediate_size": 12,
        "num_experts": 4,
        "num_local_experts": 4,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "rotary_dim": 4,
    }
    always = ("hidden_size", "num_hidden_layers", "num_attention_heads", "pad_token_id")
    settings = {name: value for name, value in small.items() if name in defaults or name in always}
    return AutoConfig.for_model(family, **settings | overrides)


def save_tiny_model(config, folder):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # Biases of zero and norms of one would hide mistakes.
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)


def observe(model, device):
    """Logits, generated tokens with their logits, and gradients accumulated over two batches."""
    tokens = TOKENS.to(device)
    with torch.no_grad():
        seen = {"logits": model(tokens[0]).logits.cpu()}
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    seen["generation"] = torch.stack(
        model.generate(tokens[0], attention_mask=torch.ones_like(tokens[0]), **options).logits
    ).cpu()
    for batch in tokens:
        model(batch, labels=batch).loss.backward()
    return seen | {name: whole(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def largest_gap(got, expected):
    assert got.keys() == expected.keys()
    gaps = {name: float((got[name].float() - expected[name].float()).abs().max().nan_to_num(1e9)) for name in expected}
    return max(gaps.values()), max(gaps, key=gaps.get)


def verdict(device, folder):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    expected = observe(AutoModelForCausalLM.from_pretrained(folder).to(device), device)
    try:
        model = AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto")
    except HeadSplitError as error:
        return f"refused: {str(error).rpartition(': ')[2]}"
    gap, where = largest_gap(observe(model, device), expected)
    return "exact" if gap < 1e-4 else f"{where} is off by {gap:.1e}"
