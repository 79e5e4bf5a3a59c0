from __future__ import annotations

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from safe_modules.engine.fix import BugReport, Fix
from safe_modules.fixes._shared import (
    ITEM_COUNT,
)

FIX = Fix(
    id="transformers.loss-scale",
    kinds=("repairs",),
    added_in="0.1.0",
    changes_results=True,
    symptom="Trainer's loss and gradient are too large by accumulation steps times ranks, and eval_loss by the ranks.",
    cause="It takes **kwargs in a forward to mean that the model divides by num_items_in_batch, and many heads do not.",
    remedy="Observe whether the count was used, and if not, take the mean of the micro-batches' losses.",
    affected="transformers 4.55.2 to 5.27.1, at least",
    links=("https://github.com/huggingface/transformers/issues/47688",),
    relies_on=ITEM_COUNT,
    no_diff_because="Each head has to declare its scaling. Spying on the count suits a runtime fix, not the library.",
    bug_report=BugReport(
        title="Trainer scales the loss of heads that take **kwargs and ignore num_items_in_batch",
        proposal=(
            "Have each head say whether it divides by the count, with accepts_loss_kwargs, and take a model that "
            "does not say so not to. A common test could hold every head to its word: the gradient of two "
            "micro-batches must equal that of one batch of both."
        ),
    ),
)


# Libraries that replace this method scale the loss in their own way.
@FIX.wraps(
    "transformers.trainer", "Trainer.compute_loss", "self", "model", "inputs", "return_outputs", "num_items_in_batch"
)
def _compute_loss(
    original: Callable[..., Any],
    trainer: Any,
    /,
    model: Any,
    inputs: Any,
    return_outputs: bool = False,
    num_items_in_batch: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    from safe_modules._loss.history import history_of
    from safe_modules._loss.item_count import rank_factor, watch

    if not _may_be_too_large(trainer, num_items_in_batch):
        return original(trainer, model, inputs, return_outputs, num_items_in_batch, *args, **kwargs)
    count = watch(num_items_in_batch)
    result = original(trainer, model, inputs, return_outputs, count, *args, **kwargs)
    steps = getattr(trainer, "current_gradient_accumulation_steps", trainer.args.gradient_accumulation_steps)
    factor = (1 if return_outputs else steps) * rank_factor(trainer)  # Only evaluation asks for the outputs.
    if count.usage.happened or factor == 1:
        return result
    FIX.repaired(
        f"divided the loss, and so the gradient, by {factor}: this model ignores num_items_in_batch. "
        "Allow for that when you compare with earlier runs, or reuse their learning rate or clipping."
    )
    if return_outputs:
        history_of(trainer).evaluation_is_divided(factor)
        return result[0] / factor, *result[1:]
    history_of(trainer).gradient_is_divided(factor)
    return result / factor


def _may_be_too_large(trainer: Any, count: Any) -> bool:
    from safe_modules._loss.item_count import is_watchable, rank_factor

    if not is_watchable(trainer, count) or hasattr(trainer.model, "accepts_loss_kwargs"):
        return False
    return trainer.args.gradient_accumulation_steps > 1 or rank_factor(trainer) > 1


class _StandIn(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        return (lambda *_: 1) if name.startswith("get_") else None


@FIX.probe
def _scales_a_plain_mean() -> bool:
    """Dividing a loss that a repaired Trainer has divided would be wrong, so this asks it, as if on two ranks."""
    import torch

    trainer = _StandIn(
        args=_StandIn(average_tokens_across_devices=True, past_index=-1, n_gpu=0),
        accelerator=_StandIn(num_processes=2),
        model_accepts_loss_kwargs=True,
        current_gradient_accumulation_steps=2,
    )
    one = torch.ones((), device="cpu")
    compute_loss = sys.modules["transformers.trainer"].Trainer.compute_loss
    return bool(compute_loss(trainer, lambda **_: {"loss": one.clone()}, {}, num_items_in_batch=one) == 2)
