"""Jobs that ran unpatched on some release of transformers or peft, and that a fix must leave running."""

import pytest
import torch
from peft import AdaLoraConfig, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from safe_modules.fixes.tp.repro.torch import TOKENS
from safe_modules.fixes.tp.repro.transformers import by_its_own_plan, logits, save_tiny_model
from safe_modules.testing import RankFailure
from scenarios import patched, stock

ADAPTERS = {
    "dora": lambda: LoraConfig(r=2, target_modules=["v_proj"], use_dora=True),
    "pissa": lambda: LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights="pissa"),
    "adalora": lambda: AdaLoraConfig(target_modules=["v_proj"], total_step=2),
}


def _save(device, folder, settings):
    save_tiny_model(folder, **settings)


def _load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, use_cache=False, **by_its_own_plan(2))


def _compiled(device, folder):
    graphs = []
    model = torch.compile(_load(folder), backend=lambda graph, _: graphs.append(graph) or graph)
    return logits(model, device)["logits"].tolist(), len(graphs)


def _under_autocast(device, folder):
    with torch.autocast(device, torch.bfloat16):
        return logits(_load(folder), device)["logits"].tolist()


class _Doubling(torch.nn.Linear):
    def forward(self, x):
        return super().forward(2 * x)


def _with_another_class(device, folder):
    model = _load(folder)
    model.model.layers[0].self_attn.o_proj.__class__ = _Doubling
    return logits(model, device)["logits"].tolist()


def _adapted(device, folder, name):
    torch.manual_seed(0)
    with torch.no_grad():
        return get_peft_model(_load(folder), ADAPTERS[name]())(input_ids=TOKENS[0].to(device)).logits.tolist()


def _outcome(launch, *job):
    try:
        return launch(*job)
    except RankFailure:
        return "raises"


class TestAcrossReleases:
    @pytest.mark.parametrize("job", [_compiled, _under_autocast, _with_another_class])
    def test_row_wise_biases_give_the_same_logits_from_as_many_graphs(self, device, tmp_path, job):
        stock(_save, 1, "cpu", tmp_path, {"attention_bias": True, "num_hidden_layers": 2})
        assert patched(job, 2, device, tmp_path) == stock(job, 2, device, tmp_path)

    @pytest.mark.parametrize("name", ADAPTERS)
    def test_other_kinds_of_adapter_end_as_they_do_unpatched(self, device, tmp_path, name):
        stock(_save, 1, "cpu", tmp_path, {})
        expected, got = (_outcome(launch, _adapted, 2, device, tmp_path, name) for launch in (stock, patched))
        assert got == expected or expected == "raises"
