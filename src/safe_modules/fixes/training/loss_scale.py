from __future__ import annotations

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import Fix, Names
from safe_modules.engine.site import fall_back_on
from safe_modules.fixes._shared import ITEM_COUNT

FIX = Fix(
    id="transformers.loss-scale",
    kinds=("repairs", "warns"),
    added_in="0.1.0",
    changes_results=True,
    symptom="Trainer's loss and gradient are too large by accumulation steps times ranks, and eval_loss by the ranks.",
    cause="It takes **kwargs in a forward to mean that the model divides by num_items_in_batch, and many heads do not.",
    remedy="If the count was not used, take the mean of the micro-batches' losses. Warn if the model may do so itself.",
    links=("https://github.com/huggingface/transformers/issues/47688",),
    relies_on=(
        *ITEM_COUNT,
        Names("torch", "_C._functions.SumBackward1", "_saved_dim _saved_self_sym_sizes"),
        Names("torch", "_C._functions.NllLossBackward0", "_saved_reduction _saved_target"),
        Names("torch", "_C._functions.MulBackward0", "_saved_self _saved_other _raw_saved_other"),
        Names("torch", "_C._functions.WhereBackward0", "_saved_condition"),
        Names("torch", "_C._functions.MaskedFillBackward0", "_saved_mask"),
    ),
)

_own_scalings: Slot[Any] = Slot("own_scaling")
"""By a Trainer's callback handler."""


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
    from safe_modules.fixes.training._history import history_of
    from safe_modules.fixes.training._item_count import rank_factor, watch
    from safe_modules.fixes.training._own_scaling import OwnScaling

    if not _may_be_too_large(trainer, num_items_in_batch):
        return original(trainer, model, inputs, return_outputs, num_items_in_batch, *args, **kwargs)
    count, labels = watch(num_items_in_batch), inputs.get("labels")
    loss, outputs = original(trainer, model, inputs, True, count, *args, **kwargs)
    result = (loss, outputs) if return_outputs else loss
    fall_back_on(original, result)
    steps = getattr(trainer, "current_gradient_accumulation_steps", trainer.args.gradient_accumulation_steps)
    factor = (1 if return_outputs else steps) * rank_factor(trainer)  # Only evaluation asks for the outputs.
    gradient_factor = factor if return_outputs else factor / _divisor_in_backward(trainer)
    if count.usage.happened or factor == gradient_factor == 1:
        return result
    scaling = _own_scalings.ensure(trainer.callback_handler, lambda: OwnScaling(trainer.model))
    divisors = _likely_divisors(trainer, steps)
    form = scaling.form_of(loss, outputs, labels, divisors, rank_factor(trainer))
    if form == "in doubt":
        FIX.warn(
            "this model ignores num_items_in_batch, so Trainer does not average its loss over micro-batches and "
            "ranks. The script may make up for that, so nothing is changed. If it does not, set accepts_loss_kwargs "
            "= False on the model before you build the Trainer. If it does, set it to True."
        )
    if form != "mean":
        if return_outputs:
            history_of(trainer).evaluation_is_not_divided()
        return result
    allow = "Allow for that when you compare with earlier runs, or reuse their learning rate or clipping."
    what = ", and so the gradient," if gradient_factor == factor else f" by {factor}, and the gradient"
    FIX.repaired(f"divided the loss{what} by {gradient_factor:g}: this model ignores num_items_in_batch. {allow}")
    if return_outputs:
        history_of(trainer).evaluation_is_divided(factor)
        return loss / factor, outputs
    if gradient_factor != 1:
        history_of(trainer).gradient_is_divided(gradient_factor)
        scaling.gradient_is_divided(gradient_factor, divisors)
    if gradient_factor == factor:
        return loss / factor
    for_backward = loss / gradient_factor
    return loss.detach() / factor + (for_backward - for_backward.detach())


def _divisor_in_backward(trainer: Any) -> int:
    """transformers 5.2 to 5.4 has accelerate divide each micro-batch's gradient, though not the loss that it logs."""
    steps = trainer.args.gradient_accumulation_steps
    return steps if trainer.accelerator.gradient_accumulation_steps == steps and not trainer.is_deepspeed_enabled else 1


def _likely_divisors(trainer: Any, steps: int) -> set[int]:
    from safe_modules.fixes.training._item_count import rank_factor

    windows = {1, steps, trainer.args.gradient_accumulation_steps}
    ranks = {1, rank_factor(trainer), trainer.accelerator.num_processes}
    return {window * count for window in windows for count in ranks} - {1}


@FIX.wraps("transformers.trainer_callback", "CallbackHandler.on_pre_optimizer_step")
def _before_step(original: Callable[..., Any], handler: Any, /, *args: Any, **kwargs: Any) -> Any:
    scaling = _own_scalings.get(handler)
    idle = sys.modules["transformers.trainer_callback"].TrainerCallback.on_pre_optimizer_step
    if scaling is None or all(
        getattr(each.on_pre_optimizer_step, "__func__", None) is idle for each in handler.callbacks
    ):
        return original(handler, *args, **kwargs)
    with scaling.watching_callbacks(handler.model):
        return original(handler, *args, **kwargs)


def _may_be_too_large(trainer: Any, count: Any) -> bool:
    from safe_modules.fixes.training._item_count import is_watchable, rank_factor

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
