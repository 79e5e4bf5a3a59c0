from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Hook
from safe_modules.engine.interventions import fire
from safe_modules.fixes._calls import arguments_of
from safe_modules.fixes._ranks import announce

ID = "transformers.uneven-eval-loss"
_MEAN = "_safe_modules_token_mean"


def _evaluation_loop(original: Callable[..., Any], trainer: Any, /, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    import math

    from safe_modules._data.first_rank import has_peers
    from safe_modules._loss.eval_loss import TokenMean
    from safe_modules._loss.item_count import scales_by_itself

    if scales_by_itself(trainer) or (trainer.accelerator.num_processes > 1) != has_peers():
        return original(trainer, dataloader, *args, **kwargs)
    wait_for_peers = announce(ID) if has_peers() else lambda: None
    mean = vars(trainer)[_MEAN] = TokenMean(trainer.accelerator, dataloader)
    try:
        output = original(trainer, dataloader, *args, **kwargs)
    finally:
        vars(trainer).pop(_MEAN, None)
    call = arguments_of(original, trainer, dataloader, *args, **kwargs)
    name = f"{call.get('metric_key_prefix', 'eval')}_loss"
    if name in output.metrics:  # Stock has gathered the losses, so all ranks are here.
        wait_for_peers()
        loss = mean.result()
        if loss is not None and not math.isclose(loss, output.metrics[name], rel_tol=1e-6):
            fire(ID, f"weighted {name} by tokens, giving {loss:.6g} rather than {output.metrics[name]:.6g}")
            output.metrics[name] = loss
    return output


def _compute_loss(
    original: Callable[..., Any],
    trainer: Any,
    /,
    model: Any,
    inputs: Any,
    return_outputs: bool = False,
    num_items_in_batch: Any = None,
    **kwargs: Any,
) -> Any:
    mean, count = vars(trainer).get(_MEAN), num_items_in_batch
    if mean is None or not mean.is_known or not return_outputs:
        return original(trainer, model, inputs, return_outputs, count, **kwargs)
    from safe_modules._loss.item_count import is_watchable, rank_factor, watch

    labels, watched = inputs.get("labels"), watch(count) if is_watchable(trainer, count) else None
    loss, outputs = original(trainer, model, inputs, True, count if watched is None else watched, **kwargs)
    items = float(count) if watched is not None and watched.usage.happened else None
    mean.add(loss, outputs, labels, items, 1 if count is None else rank_factor(trainer))
    return loss, outputs


FIX = Fix(
    id=ID,
    symptom="eval_loss changes with the batch size and the number of ranks.",
    cause="It is a mean of the batches' means, however many tokens each has, and counts examples that pad the last.",
    remedy="Where each batch's loss is found to be a mean over its tokens, take the mean over all real tokens.",
    affected="transformers 4.55.2 to 5.27.1, at least",
    links=("https://github.com/huggingface/transformers/issues/39241",),
    hooks=(
        Hook("transformers.trainer", "Trainer.evaluation_loop", _evaluation_loop, ("self", "dataloader")),
        Hook(
            "transformers.trainer",
            "Trainer.compute_loss",
            _compute_loss,
            ("self", "model", "inputs", "return_outputs", "num_items_in_batch"),
        ),
    ),
)
