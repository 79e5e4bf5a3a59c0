from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Hook
from safe_modules.engine.interventions import fire

ID = "transformers.predict-order"


def _get_test_dataloader(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    from torch.utils.data import SequentialSampler
    from transformers.trainer_pt_utils import LengthGroupedSampler

    from safe_modules.checkpoint._shadow import shadowed

    choose = trainer._get_eval_sampler

    def in_order(dataset: Any) -> Any:
        if not isinstance(sampler := choose(dataset), LengthGroupedSampler):
            return sampler
        fire(ID, "predicted in the dataset's order, rather than grouped by length")
        return SequentialSampler(dataset)

    with shadowed(trainer, "_get_eval_sampler", in_order):
        return original(trainer, *args, **kwargs)


FIX = Fix(
    id=ID,
    symptom="With length grouping, Trainer.predict returns its rows shuffled.",
    cause="The test loader uses the grouping sampler too, and nothing undoes its permutation.",
    remedy="Predict in the dataset's order.",
    affected="transformers 4.55.2 to 5.27.1, at least",
    links=(),
    hooks=(Hook("transformers.trainer", "Trainer.get_test_dataloader", _get_test_dataloader),),
)
