from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules._runtime.state import Slot, shadowed
from safe_modules.engine.fix import Fix, arguments_of
from safe_modules.fixes._shared import ITEM_COUNT, RANKS, ranks_of_accelerator, trainer_is_created

FIX = Fix(
    id="transformers.uneven-eval-loss",
    kinds=("repairs",),
    added_in="0.1.0",
    changes_results=True,
    symptom="eval_loss changes with the batch size and the number of ranks.",
    cause="It is a mean of the batches' means, however many tokens each has, and counts examples that pad the last.",
    remedy="Where each batch's loss is found to be a mean over its tokens, take the mean over all real tokens.",
    links=("https://github.com/huggingface/transformers/issues/39241",),
    relies_on=(*RANKS, *ITEM_COUNT),
    acts_together=True,
)

_means: Slot[Any] = Slot("token_mean")


@FIX.on(trainer_is_created)
def _is_left_alone(trainer: Any) -> bool:
    from safe_modules.fixes.training._item_count import scales_by_itself

    if is_own := scales_by_itself(trainer):
        FIX.is_off_for(
            f"off for {type(trainer).__name__}, which computes its own loss, so eval_loss may depend on the batch size"
        )
    return is_own


@FIX.wraps("transformers.trainer", "Trainer.evaluation_loop", "self", "dataloader")
def _evaluation_loop(original: Callable[..., Any], trainer: Any, /, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    import math

    from safe_modules.fixes.training._eval_loss import TokenMean
    from safe_modules.fixes.training._history import history_of

    ranks = ranks_of_accelerator(trainer.accelerator)
    if _is_left_alone(trainer) or (ranks.size > 1 and not ranks.has_peers):
        return original(trainer, dataloader, *args, **kwargs)
    ranks.announce(FIX.id)
    outer, mean = _means.get(trainer), TokenMean(trainer.accelerator, dataloader)  # A callback may evaluate too.
    _means.set(trainer, mean)
    try:
        with shadowed(trainer, "prediction_step", mean.checking(trainer.prediction_step)):
            output = original(trainer, dataloader, *args, **kwargs)
    finally:
        _means.set(trainer, outer)
    call = arguments_of(original, trainer, dataloader, *args, **kwargs)
    name = f"{call.get('metric_key_prefix', 'eval')}_loss"
    if name in output.metrics and ranks.all_have(FIX.id, have_met=True):  # Stock has gathered the losses.
        loss = mean.result(ranks)
        if loss is not None and not math.isclose(loss, output.metrics[name], rel_tol=1e-6):
            FIX.repaired(f"weighted {name} by tokens, giving {loss:.6g} rather than {output.metrics[name]:.6g}")
            history_of(trainer).evaluation_is_weighted(output.metrics[name])
            output.metrics[name] = loss
    return output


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
    mean, count = _means.get(trainer), num_items_in_batch
    if mean is None or not mean.is_known or not return_outputs:
        return original(trainer, model, inputs, return_outputs, count, *args, **kwargs)
    from safe_modules.fixes.training._item_count import is_watchable, rank_factor, watch

    labels, watched = inputs.get("labels"), watch(count) if is_watchable(trainer, count) else None
    loss, outputs = original(trainer, model, inputs, True, count if watched is None else watched, *args, **kwargs)
    items = float(count) if watched is not None and watched.usage.happened else None
    try:
        mean.add(loss, outputs, labels, items, 1 if count is None else rank_factor(trainer))
    except Exception as error:  # Such as running out of memory. All ranks learn of it when the evaluation ends.
        mean.is_known = False
        FIX.tell(
            f"could not add up the tokens' losses, so this evaluation keeps Trainer's own. Please report it: {error!r}"
        )
    return loss, outputs
