from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules._runtime.state import shadowed
from safe_modules.engine.fix import Fix, Names

FIX = Fix(
    id="transformers.predict-order",
    kinds=("repairs",),
    added_in="0.1.0",
    changes_results=True,
    symptom="With length grouping, Trainer.predict returns its rows shuffled.",
    cause="The test loader uses the grouping sampler too, and nothing undoes its permutation.",
    remedy="Predict in the dataset's order.",
    affected="transformers 4.55.2 to 5.27.1, at least",
    links=("https://github.com/huggingface/transformers/pull/33514",),
    relies_on=(Names("transformers.trainer", "Trainer", "_get_eval_sampler"),),
)


@FIX.wraps("transformers.trainer", "Trainer.get_test_dataloader")
def _get_test_dataloader(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    from torch.utils.data import SequentialSampler
    from transformers.trainer_pt_utils import LengthGroupedSampler

    choose = trainer._get_eval_sampler

    def in_order(dataset: Any, *others: Any, **options: Any) -> Any:
        if not isinstance(sampler := choose(dataset, *others, **options), LengthGroupedSampler):
            return sampler
        FIX.repaired("predicted in the dataset's order, rather than grouped by length")
        return SequentialSampler(dataset)

    with shadowed(trainer, "_get_eval_sampler", in_order):
        return original(trainer, *args, **kwargs)
