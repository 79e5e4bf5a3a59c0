import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    EarlyStoppingCallback,
    LlamaConfig,
    LlamaForCausalLM,
    LlamaForSequenceClassification,
    Trainer,
    TrainerCallback,
    default_data_collator,
)

from safe_modules.fixes._repro import Outcome
from safe_modules.fixes._repro.ranks import on_ranks
from safe_modules.fixes._repro.trainer import SIZES, Regression, quiet_trainer, regression_data, token_data


def gradient(model: nn.Module) -> Tensor:
    trained = (p for p in model.parameters() if p.requires_grad)
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in trained]).cpu()


class _KeepGradient(TrainerCallback):
    def on_pre_optimizer_step(self, *args: Any, model: nn.Module, **kwargs: Any) -> None:
        self.gradient = gradient(model)


def one_step(
    device: str, model: nn.Module, data: list[Any], kind: type = Trainer, extras: Any = None, **more: Any
) -> tuple[Tensor, float, float]:
    """Trainer's gradient, logged loss and eval_loss, on 16 examples."""
    settings = {"max_steps": 1, "logging_steps": 1, "learning_rate": 0.0, "max_grad_norm": 0.0, "save_strategy": "no"}
    settings |= {"gradient_accumulation_steps": 4, "per_device_eval_batch_size": 2, "ddp_find_unused_parameters": True}
    kept = _KeepGradient()
    with tempfile.TemporaryDirectory() as folder:
        trainer = quiet_trainer(
            device, folder, model, data, kind, {"callbacks": [kept], **(extras or {})}, **settings | more
        )
        trainer.train()
        return kept.gradient, trainer.state.log_history[0]["loss"], trainer.evaluate(data)["eval_loss"]


def ratios(device: str, build: Callable[[], nn.Module], data: list[Any], **settings: Any) -> list[float]:
    """Those three, as multiples of what the bare model gives on one batch."""
    bare = build().to(device)
    loss = bare(**{name: value.to(device) for name, value in default_data_collator(data).items()})["loss"]
    loss.backward()
    got, logged, evaluated = one_step(device, build(), data, **settings)
    return [
        1 + float((got - gradient(bare)).norm() / gradient(bare).norm()),
        logged / loss.item(),
        evaluated / loss.item(),
    ]


def classifier() -> nn.Module:
    torch.manual_seed(0)
    return LlamaForSequenceClassification(LlamaConfig(**SIZES, pad_token_id=0))


def classes() -> list[Any]:
    return [{"input_ids": row["input_ids"], "labels": row["input_ids"][0] % 2} for row in token_data()[:16]]


def loss_scale(device: str) -> Outcome:
    """Two ranks with four micro-batches each give a classifier the gradient of one batch of all their examples."""
    found = on_ranks(ratios, 2, device, classifier, classes())[0]
    figure = "gradient, loss and eval_loss are {:.2f}, {:.2f} and {:.2f} times the truth".format(*found)
    return Outcome(all(abs(ratio - 1) < 1e-3 for ratio in found), figure)


def causal_model() -> nn.Module:
    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(**SIZES, initializer_range=0.5))


def relative_error(device: str, build: Callable[[], nn.Module], examples: int, batch_size: int) -> float:
    data: list[Any] = token_data()[:examples]
    for number, example in enumerate(data):
        example["labels"] = example["labels"].masked_fill(torch.arange(8) <= number % 7, -100)
    model = build().eval()
    expected = model(**default_data_collator(data))["loss"].item()
    with tempfile.TemporaryDirectory() as folder:
        trainer = quiet_trainer(device, folder, model, None, per_device_eval_batch_size=batch_size)
        return abs(trainer.evaluate(data)["eval_loss"] / expected - 1)


def uneven_eval_loss(device: str) -> Outcome:
    """A causal model's eval_loss, on examples with few and many labels, is what one batch of them all gives."""
    error = on_ranks(relative_error, 1, device, causal_model, 14, 2)[0]
    return Outcome(error < 1e-5, f"eval_loss is off by {error:.2%}")


def last_step(device: str, folder: str, resume_at: int | None, patiences: tuple[int, ...] = (3,)) -> int:
    extras = {"eval_dataset": regression_data()[:2], "callbacks": list(map(EarlyStoppingCallback, patiences))}
    settings: dict[str, Any] = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
    settings |= {"save_steps": 1, "learning_rate": 0.0}
    trainer = quiet_trainer(device, folder, Regression(), regression_data(), extras=extras, **settings)
    return trainer.train(resume_from_checkpoint=resume_at and f"{folder}/checkpoint-{resume_at}").global_step


def early_stopping(device: str) -> Outcome:
    """A resumed run whose metric never improves stops at the step where an unbroken one does."""
    with tempfile.TemporaryDirectory() as folder:
        unbroken, resumed = (on_ranks(last_step, 1, device, folder, step)[0] for step in (None, 3))
    return Outcome(resumed == unbroken, f"it stops at step {resumed}, and the unbroken run at {unbroken}")
