"""Trainer's loss, gradient and eval_loss, against the bare model on one batch of all the examples."""

import functools
import inspect
import math
import tempfile

import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from torch import nn

import safe_modules
from safe_modules.fixes._repro import Warnings
from safe_modules.fixes._repro.trainer import SIZES, quiet_trainer, token_data, weights
from safe_modules.fixes.training.repro.transformers import (
    causal_model,
    classes,
    classifier,
    one_step,
    ratios,
    relative_error,
)
from scenarios import fired, patched, stock

HEADS = [
    *(f"Bert{head}" for head in ("ForMaskedLM", "ForSequenceClassification", "ForTokenClassification", "LMHeadModel")),
    *(f"{family}For{task}" for family in ("Llama", "Qwen2") for task in ("CausalLM", "SequenceClassification")),
    *(f"{family}ForTokenClassification" for family in ("Llama", "GPT2", "Electra")),
    *(f"{family}ForSequenceClassification" for family in ("GPT2", "Roberta", "DistilBert", "Mistral", "Albert")),
    *(f"{family}ForConditionalGeneration" for family in ("T5", "Bart")),
    "GPT2LMHeadModel",
    "RobertaForMaskedLM",
    "GPTNeoXForCausalLM",
    "OPTForCausalLM",
]
OWN_SIZES = {"d_model", "d_kv", "d_ff", "dim", "hidden_dim", "ffn_dim", "embedding_size", "word_embed_proj_dim"}
for _head in (*HEADS, "Wav2Vec2ForCTC"):
    getattr(hf, _head)  # Imported once, rather than by every rank.


def _build(head):
    kind = getattr(hf, head)
    settings = {**SIZES, "pad_token_id": 0, "decoder_start_token_id": 0, "num_key_value_heads": 2, "use_cache": False}
    settings["classifier_dropout"] = 0.0
    for name, value in kind.config_class().to_dict().items():
        if "drop" in name and isinstance(value, float):
            settings[name] = 0.0
        elif name in OWN_SIZES or name.endswith("_ffn_dim"):
            settings[name] = 16
        elif name in ("num_decoder_layers", "decoder_layers", "decoder_attention_heads"):
            settings[name] = 1
    torch.manual_seed(0)
    return kind(kind.config_class(**settings, **{"is_decoder": True} if head == "BertLMHeadModel" else {}))


def _data(head):
    if "SequenceClassification" in head:
        return classes()
    first_ignored = [
        {**row, "labels": row["labels"].index_fill(0, torch.tensor([0]), -100)} for row in token_data()[:16]
    ]
    return [{**row, "labels": row["input_ids"] % 2} for row in first_ignored] if "Token" in head else first_ignored


def _sweep(device, heads):
    return {head: ratios(device, functools.partial(_build, head), _data(head)) for head in heads}


class Own(nn.Module):
    has_logits = False

    def __init__(self, divides):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.divides = nn.Embedding(64, 64), divides

    def forward(self, input_ids, labels, **kwargs):
        count = kwargs.get("num_items_in_batch")
        count = None if count is None else count.to(labels.device)  # Moving it is no use of it.
        logits = self.embedding(input_ids)
        losses = nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
        loss = losses.sum() / count if self.divides and count is not None else losses.mean()
        return {"loss": loss, "logits": logits} if self.has_logits else {"loss": loss}


def _entropy(logits, labels, reduction="mean"):
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction=reduction)


def _masked(logits, labels):
    mask = torch.arange(labels.numel(), device=labels.device) % 8 < 4
    return (_entropy(logits, labels.masked_fill(~mask.view_as(labels), -100), "none") * mask).sum(-1), mask.sum()


def _chosen(logits, labels):
    is_chosen = torch.arange(labels.shape[1], device=labels.device).expand_as(labels) < 3
    return torch.where(is_chosen, _entropy(logits, labels, "none").view_as(labels), 0)


# Each takes the logits, the labels and a divisor.
FORMULAS = {
    "a quotient": lambda x, y, n: _entropy(x, y) / n,
    "a product": lambda x, y, n: (1 / n) * _entropy(x, y).float(),
    "in place, by a tensor": lambda x, y, n: _entropy(x, y).clone().div_(torch.tensor(n, device=x.device)),
    "before the mean": lambda x, y, n: (_entropy(x, y, "none") / n).mean(),
    "in a sum's count": lambda x, y, n: _entropy(x, y, "sum") / (y.numel() * n),
    "in a mask's count": lambda x, y, n: _masked(x, y)[0] / (_masked(x, y)[1] * n),
    "in a squared error's count": lambda x, y, n: nn.MSELoss(reduction="sum")(x[:, 0, 0], y[:, 0] / 9) / (len(y) * n),
    "of each term": lambda x, y, n: _entropy(x, y) / n + x.square().mean() / n,
    "behind guards": lambda x, y, n: torch.nan_to_num(_entropy(x, y) / n).clamp(max=100).sum(-1),
    "in a weighted count": lambda x, y, n: 0.3 * (_chosen(x, y).sum() / (y[:, :3].numel() * n)),
}
PER_EXAMPLE = {"in the batch's size": lambda x, y, n: _entropy(x, y, "sum") / (len(y) * n)}
SUMS = {
    "a sum": lambda x, y, n: _entropy(x, y, "sum"),
    "a sum of each token's": lambda x, y, n: _entropy(x, y, "none").sum(),
}
DOUBTFUL = {
    "a view": lambda x, y, n: (_entropy(x, y) / n).reshape(()),
    "a sum by a product": lambda x, y, n: torch.dot(losses := _entropy(x, y, "none"), torch.ones_like(losses)),
    "a loop over the examples": lambda x, y, n: sum(map(nn.functional.cross_entropy, x, y)),
    "a mean times its count": lambda x, y, n: _entropy(x, y) * y.ne(-100).sum() / 30,
    "a sum over a fixed budget": lambda x, y, n: _entropy(x, y, "sum") / 1000,
}


class Dividing(Own):
    def __init__(self, formula, divisor):
        super().__init__(divides=False)
        self.formula, self.divisor = formula, divisor

    def forward(self, input_ids, labels, **kwargs):
        logits = self.embedding(input_ids)
        loss = (FORMULAS | PER_EXAMPLE | SUMS | DOUBTFUL)[self.formula](logits, labels, self.divisor)
        return {"loss": loss, "logits": logits} if self.has_logits else {"loss": loss}


def _divided_in_forward(device, divisor, formulas=(*FORMULAS, *DOUBTFUL)):
    warnings = Warnings()
    runs = {name: one_step(device, Dividing(name, divisor), token_data()[:16]) for name in formulas}
    return {name: (gradient.tolist(), *losses) for name, (gradient, *losses) in runs.items()}, warnings.text


class _DividingCallback(hf.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        for parameter in model.parameters():
            parameter.grad /= args.gradient_accumulation_steps


def _divided_around_a_head(device, folder, where):
    model = classifier()
    forward = model.forward

    @functools.wraps(forward)
    def dividing(*args, **kwargs):
        return {"loss": forward(*args, **kwargs).loss / 4}

    extras = {"callbacks": [_DividingCallback()]} if where == "a callback" else {}
    if not extras:
        model.forward = dividing
    settings = {"max_steps": 2, "gradient_accumulation_steps": 4, "optim": "sgd", "max_grad_norm": 0}
    quiet_trainer(device, folder, model, classes(), extras=extras, learning_rate=0.1, **settings).train()
    return weights(model).tolist()


def _not_divided_in_forward(device):
    return {name: ratios(device, functools.partial(Dividing, name, 1), token_data()[:16]) for name in FORMULAS}


def _divided_with_no_graph(device, folder):
    """By the ranks in an evaluation that comes first, and by the whole factor in a compiled model."""
    results = []
    for has_logits in (False, True):
        evaluated, compiled = Dividing("a quotient", 2), Dividing("a quotient", 8)
        evaluated.has_logits = compiled.has_logits = has_logits
        compiled.compile(backend="aot_eager")
        trainer = quiet_trainer(device, folder, evaluated, None, average_tokens_across_devices=True)
        results.append(trainer.evaluate(token_data()[:16])["eval_loss"])
        results.append(one_step(device, compiled, token_data()[:16], ddp_find_unused_parameters=False)[0].tolist())
    return results


SCRIPT = torch.jit.CompilationUnit("def at_least_one(count: Tensor):\n    return count.clamp(min=1)\n")
CONVERSIONS = {
    "torch.tensor": lambda count: torch.tensor(count),
    "new_tensor": lambda count: torch.ones((), device=count.device).new_tensor(count),
    "as_tensor": lambda count: torch.as_tensor(count, dtype=torch.float32),
    "Parameter": lambda count: nn.Parameter(count.float(), requires_grad=False),
    "TorchScript": lambda count: SCRIPT.at_least_one(count),
}


class Converting(Own):
    def __init__(self, conversion):
        super().__init__(divides=True)
        self.conversion = conversion

    def forward(self, input_ids, labels, num_items_in_batch=None, **kwargs):
        count = None if num_items_in_batch is None else CONVERSIONS[self.conversion](num_items_in_batch)
        return super().forward(input_ids, labels, num_items_in_batch=count)


def _converted(device):
    return [one_step(device, Converting(name), token_data()[:16])[0].tolist() for name in CONVERSIONS], fired()


def _without_labels(model, args, kwargs):
    return args, {name: value for name, value in kwargs.items() if name not in ("labels", "num_items_in_batch")}


def _halved_by_the_library(device):
    """A head for questions returns the mean of two losses, which is no allowance for two micro-batches."""
    data = [{"input_ids": row["input_ids"], "start_positions": 1, "end_positions": 2} for row in token_data()[:16]]
    model, warnings = _build("BertForQuestionAnswering"), Warnings()
    model.register_forward_pre_hook(_without_labels, with_kwargs=True)  # Trainer counts them, and the head has none.
    one_step(
        device,
        model,
        [{**row, "labels": 0} for row in data],
        gradient_accumulation_steps=2,
        bf16=True,
        remove_unused_columns=False,
    )
    return warnings.text


def _with_lora():
    return get_peft_model(classifier(), LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))


def _with_mixed_adapters():
    settings = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    return get_peft_model(classifier(), settings, mixed=True)


def _speech(device, head="Wav2Vec2ForCTC", labels=(1, 2)):
    """CTC's loss is a sum by default."""
    torch.manual_seed(0)
    sizes = {"conv_dim": (4,), "conv_stride": (2,), "conv_kernel": (2,), "num_conv_pos_embedding_groups": 2}
    model = getattr(hf, head)(hf.Wav2Vec2Config(**SIZES, **sizes, apply_spec_augment=False, layerdrop=0))
    data = [{"input_values": torch.randn(20), "labels": torch.tensor(labels)} for _ in range(16)]
    return one_step(device, model, data)[0].tolist(), fired()


def _unreadable(device, patches):
    """Its labels fail at a question that only we ask."""

    if patches:  # `patched` takes a fix that stands down for a failure.
        safe_modules.patch_all()

    class Labels(torch.Tensor):
        def dim(self):
            raise NotImplementedError

    class Relabelling(hf.Trainer):
        def _prepare_inputs(self, inputs):
            return (inputs := super()._prepare_inputs(inputs)) | {"labels": inputs["labels"].as_subclass(Labels)}

    class Plain(Own):
        def forward(self, input_ids, labels, **kwargs):
            return super().forward(input_ids, labels.as_subclass(torch.Tensor))

    with tempfile.TemporaryDirectory() as folder:
        settings = {"max_steps": 1, "gradient_accumulation_steps": 2, "save_strategy": "no"}
        return quiet_trainer(device, folder, Plain(False), token_data(), Relabelling, **settings).train().training_loss


def _compiled(device, divides):
    graphs, model = [], Own(divides)
    model.has_logits = True  # A compiled graph hides its nodes, so only these show that the loss is a plain mean.
    aot_eager = torch._dynamo.lookup_backend("aot_eager")
    model.compile(backend=lambda graph, inputs: graphs.append(graph) or aot_eager(graph, inputs), fullgraph=True)
    gradient, *losses = one_step(device, model, token_data()[:16], ddp_find_unused_parameters=False)
    return gradient.tolist(), losses, len(graphs)


class _DividesInACheckpoint(Own):
    def forward(self, input_ids, labels, **kwargs):
        total = sum(each.square().sum() for each in self.parameters()) * input_ids.sum()
        count = kwargs.get("num_items_in_batch", 1)  # Older releases give an evaluation none.
        return {"loss": torch.utils.checkpoint.checkpoint(lambda x: x / count, total, use_reentrant=False)}


def _compiled_checkpoint(device):
    model = _DividesInACheckpoint(True)
    model.compile(backend="aot_eager", fullgraph=True)
    gradient, *losses = one_step(device, model, token_data()[:16], ddp_find_unused_parameters=False)
    return gradient.tolist(), losses[0]


class _OwnLoss(hf.Trainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs)


class _OwnStep(hf.Trainer):
    def training_step(self, *args, **kwargs):
        return super().training_step(*args, **kwargs)


def _mean_loss(outputs, labels, num_items_in_batch=None):
    return nn.functional.cross_entropy(outputs["logits"], labels)


def _left_alone(device):
    declared = classifier()
    declared.accepts_loss_kwargs = True
    runs = [
        one_step(device, causal_model(), token_data()[:16]),
        one_step(device, declared, classes()),
        one_step(device, classifier(), classes(), _OwnLoss),
        one_step(device, classifier(), classes(), _OwnStep),
        one_step(device, classifier(), classes(), extras={"compute_loss_func": _mean_loss}),
    ]
    return [(gradient.tolist(), *losses) for gradient, *losses in runs], fired()


def _two_steps(device, folder, resume):
    warnings = Warnings()
    settings = {"max_steps": 2, "save_steps": 1, "gradient_accumulation_steps": 2}
    trainer = quiet_trainer(device, folder, classifier(), classes(), **settings)
    trainer.train(resume_from_checkpoint=f"{folder}/checkpoint-1" if resume else None)
    return warnings.text


def _eval_errors(device):
    builders = (causal_model, functools.partial(_build, "T5ForConditionalGeneration"))
    return [relative_error(device, build, 13, batch_size) for build in builders for batch_size in (1, 3)]


def _own_eval_error(device):
    return relative_error(device, functools.partial(Own, False), 12, 3)


def _wrapped_on_the_class(device):
    compute_loss = hf.Trainer.compute_loss

    @functools.wraps(compute_loss)
    def made_up_for(*args, **kwargs):
        loss = compute_loss(*args, **kwargs)
        return loss if isinstance(loss, tuple) else loss / 4

    hf.Trainer.compute_loss = made_up_for
    return one_step(device, classifier(), classes())[0].tolist()


class _InBits(hf.Trainer):
    def prediction_step(self, *args, **kwargs):
        loss, *rest = super().prediction_step(*args, **kwargs)
        return loss / math.log(2), *rest


class _OwnEvalLoader(hf.Trainer):
    def get_eval_dataloader(self, *_):
        return torch.utils.data.DataLoader(self.eval_dataset, batch_size=4)


class _Regularised(Own):
    def forward(self, input_ids, labels):
        logits = self.embedding(input_ids)
        return {
            "loss": (nn.functional.cross_entropy(logits.transpose(1, 2), labels) * 1.015).bfloat16(),
            "logits": logits,
        }


def _unusual_evaluation(device, folder, how):
    """eval_loss at the end of an epoch whose last batch is short."""
    rows, extras = token_data()[:16], {}
    if how in ("bits", "regularised"):
        rows = [
            {**row, "labels": row["labels"].masked_fill(torch.arange(8) < n % 2, -100)} for n, row in enumerate(rows)
        ]
    if how == "two rows":
        rows, extras = rows[:15], {"data_collator": lambda examples: hf.default_data_collator(examples * 2)}
    kind = {"bits": _InBits, "own loader": _OwnEvalLoader}.get(how, hf.Trainer)
    model = _Regularised(False) if how == "regularised" else causal_model()
    settings = {"eval_strategy": "epoch", "num_train_epochs": 1, "save_strategy": "no"}
    settings["per_device_eval_batch_size"] = 4 if how == "two rows" else 1
    trainer = quiet_trainer(device, folder, model, token_data()[:3], kind, extras | {"eval_dataset": rows}, **settings)
    trainer.train()
    return trainer.state.log_history[0]["eval_loss"]


class TestTrainerLoss:
    def test_a_script_that_wraps_compute_loss_on_the_class_is_unchanged(self, device):
        assert patched(_wrapped_on_the_class, 1, device) == stock(_wrapped_on_the_class, 1, device)

    @pytest.mark.parametrize("how", ["two rows", "own loader", "bits"])
    def test_an_evaluation_that_we_cannot_follow_keeps_its_figure(self, device, tmp_path, how):
        got, expected = (launch(_unusual_evaluation, 1, device, tmp_path, how) for launch in (patched, stock))
        assert got == expected

    def test_a_small_extra_term_of_a_half_precision_loss_is_kept(self, device, tmp_path):
        got, expected = (launch(_unusual_evaluation, 1, device, tmp_path, "regularised") for launch in (patched, stock))
        assert got == pytest.approx(expected, rel=0.004)

    @pytest.mark.parametrize("part", range(2))
    def test_heads(self, device, part):
        found = patched(_sweep, 2, device, HEADS[part::2])[0]
        assert found == {head: pytest.approx([1, 1, 1], abs=1e-3) for head in HEADS[part::2]}

    @pytest.mark.parametrize("build", [_with_lora, *(functools.partial(Own, divides) for divides in (False, True))])
    def test_wrapped_and_user_written_models(self, device, build):
        data = classes() if build is _with_lora else token_data()[:16]
        assert patched(ratios, 2, device, build, data)[0] == pytest.approx([1, 1, 1], abs=1e-3)

    @pytest.mark.parametrize(("world_size", "divisor"), [(1, 4), (2, 8)])
    def test_a_model_that_divides_in_its_forward_is_unchanged(self, device, world_size, divisor):
        results, warnings = patched(_divided_in_forward, world_size, device, divisor)[0]
        assert results == stock(_divided_in_forward, world_size, device, divisor)[0][0]
        assert "accepts_loss_kwargs" in warnings

    def test_a_sum_over_the_batch_is_unchanged_and_not_warned_of(self, device):
        job = _divided_in_forward, 2, device, 1, list(SUMS)
        assert patched(*job) == stock(*job)
        assert patched(_speech, 1, device) == stock(_speech, 1, device)

    def test_a_mean_over_examples_is_repaired_unless_it_is_divided(self, device):
        build = functools.partial(Dividing, "in the batch's size", 1)
        assert patched(ratios, 1, device, build, token_data()[:8])[0] == pytest.approx([1, 1, 1], abs=1e-3)
        job = _divided_in_forward, 1, device, 4, list(PER_EXAMPLE)
        assert patched(*job)[0][0] == stock(*job)[0][0]

    def test_another_head_of_a_speech_model_is_not_taken_for_a_sum(self, device):
        job = _speech, 1, device, "Wav2Vec2ForSequenceClassification", 1
        (got, fixes), (unpatched, _) = patched(*job)[0], stock(*job)[0]
        takes_the_count = "kwargs" in inspect.signature(hf.Wav2Vec2ForSequenceClassification.forward).parameters
        assert torch.tensor(unpatched).norm() / torch.tensor(got).norm() == pytest.approx(4 if takes_the_count else 1)
        assert ("transformers.loss-scale" in fixes) == takes_the_count

    def test_mixed_adapters_are_repaired(self, device):
        job = functools.partial(ratios, label_names=["labels"], remove_unused_columns=False)
        found = patched(job, 1, device, _with_mixed_adapters, classes()[:8])[0]
        assert found == pytest.approx([1, 1, 1], abs=1e-3)

    def test_a_loss_that_we_fail_to_read_is_left_alone(self, device):
        assert stock(_unreadable, 1, device, True) == stock(_unreadable, 1, device, False)

    @pytest.mark.parametrize("where", ["a wrapper", "a callback"])
    def test_so_is_a_head_of_the_library_whose_script_divides(self, device, tmp_path, where):
        job = _divided_around_a_head, 1, device, tmp_path, where
        assert patched(*job) == stock(*job)

    def test_a_division_in_the_librarys_own_head_is_no_allowance(self, device):
        assert "may make up" not in patched(_halved_by_the_library, 1, device)[0]

    def test_the_same_formulas_with_no_division_are_repaired(self, device):
        found = patched(_not_divided_in_forward, 2, device)[0]
        assert found == {name: pytest.approx([1, 1, 1], abs=1e-3) for name in FORMULAS}

    def test_a_division_that_no_graph_shows_is_not_made_twice(self, device, tmp_path):
        job = _divided_with_no_graph, 2, device, tmp_path
        assert patched(*job) == stock(*job)

    def test_a_count_that_is_used_past_pythons_overrides_is_used(self, device):
        assert patched(_converted, 1, device) == stock(_converted, 1, device)

    def test_a_compiled_loss_may_use_the_count_inside_a_checkpoint(self, device):
        assert patched(_compiled_checkpoint, 1, device) == stock(_compiled_checkpoint, 1, device)

    def test_compiled_models(self, device):
        right = stock(_compiled, 2, device, True)[0]
        assert patched(_compiled, 2, device, True)[0] == right
        gradient, losses, graphs = patched(_compiled, 2, device, False)[0]
        assert (gradient, losses, graphs) == (
            pytest.approx(right[0], abs=1e-7),
            pytest.approx(right[1], rel=1e-3),
            right[2],
        )

    def test_right_heads_and_programs_that_scale_by_themselves_are_unchanged(self, device):
        assert patched(_left_alone, 2, device) == stock(_left_alone, 2, device)

    @pytest.mark.parametrize("writer", [stock, patched])
    def test_the_factor_is_logged_and_unpatched_optimizer_state_warns(self, device, tmp_path, writer):
        writer(_two_steps, 1, device, tmp_path, False)
        warnings = patched(_two_steps, 1, device, tmp_path, True)[0]
        assert warnings.count("the gradient, by 2:") == 1
        assert warnings.count("from an unpatched job") == (writer is stock)

    @pytest.mark.parametrize("world_size", [1, 2])
    def test_eval_loss_is_independent_of_the_batching(self, device, world_size):
        assert max(patched(_eval_errors, world_size, device)[0]) < 1e-5

    def test_a_loss_that_is_no_token_mean_is_not_reweighted(self, device):
        assert patched(_own_eval_error, 1, device) == stock(_own_eval_error, 1, device)
