"""A Trainer job that is killed during a save, and restarted, ends on the weights of one that never stopped."""

import tempfile
from typing import Any

from torch import Tensor
from transformers import Trainer

from safe_modules.repro import Outcome
from safe_modules.repro._accident import die, run_until_killed
from safe_modules.repro._ranks import on_ranks
from safe_modules.repro._trainer import Regression, quiet_trainer, regression_data, weights
from safe_modules.testing import RankFailure


class _Preempted(Trainer):
    def save_model(self, *args: Any, **kwargs: Any) -> None:
        super().save_model(*args, **kwargs)
        if self.state.global_step == 4:
            die()


def _train(device: str, folder: str, kind: type, resume: bool) -> Tensor:
    trainer = quiet_trainer(device, folder, Regression(), regression_data(), kind, max_steps=5, save_steps=2)
    trainer.train(resume_from_checkpoint=resume)
    return weights(trainer.model)


def check(device: str) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        unbroken = on_ranks(_train, 1, device, f"{folder}/unbroken", Trainer, False)[0]
        run_until_killed(_train, 1, device, folder, _Preempted, False)
        try:
            restarted = on_ranks(_train, 1, device, folder, Trainer, True)[0]
        except RankFailure as failure:
            if "trainer_state.json" not in failure.errors[0]:
                raise
            return Outcome(False, "the restart takes the torn folder, and misses trainer_state.json")
    gap = float((restarted - unbroken).abs().max())
    return Outcome(gap == 0, f"the restart ends {gap:.2g} from the unbroken run")
