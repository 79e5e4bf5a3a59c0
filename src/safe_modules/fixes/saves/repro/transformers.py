import os
import signal
import tempfile
import time
from typing import Any

from torch import Tensor
from transformers import Trainer, TrainerCallback, TrainingArguments

from safe_modules.fixes._repro import Outcome
from safe_modules.fixes._repro.ranks import on_ranks
from safe_modules.fixes._repro.trainer import Regression, quiet_trainer, regression_data, weights
from safe_modules.fixes.saves.repro import die, run_until_killed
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


def torn_checkpoint(device: str) -> Outcome:
    """A Trainer job that is killed during a save, and restarted, ends on the weights of one that never stopped."""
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


HAS_SAVES_ON_A_SIGNAL = hasattr(TrainingArguments, "enable_jit_checkpoint")


def preempt(trainer: Any) -> None:
    """Returns once Trainer has taken note of the signal, for which it would otherwise wait three seconds."""
    (manager,) = (each.jit_manager for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager"))
    manager.kill_wait = 0
    os.kill(os.getpid(), signal.SIGTERM)
    while not manager.is_checkpoint_requested:
        time.sleep(0.001)


def train(device: str, folder: str, preempted_ranks: tuple[int, ...], resume: bool) -> tuple[int, Tensor]:
    class Scheduler(TrainerCallback):
        def on_substep_end(self, args: Any, state: Any, *others: Any, **kwargs: Any) -> None:
            if state.global_step == 1 and args.process_index in preempted_ranks:
                preempt(trainer)

    settings: dict[str, Any] = {"max_steps": 4, "gradient_accumulation_steps": 2, "enable_jit_checkpoint": True}
    trainer = quiet_trainer(device, folder, Regression(), regression_data(), learning_rate=0.01, **settings)
    trainer.add_callback(Scheduler())
    return trainer.train(resume_from_checkpoint=resume).global_step, weights(trainer.model)


def sigterm_save(device: str) -> Outcome:
    """A Trainer job that saves on SIGTERM inside a step, and is restarted, ends on the weights of an unbroken one."""
    if not HAS_SAVES_ON_A_SIGNAL:
        return Outcome(True, "this transformers does not save on a signal")
    with tempfile.TemporaryDirectory() as folder:
        _, unbroken = on_ranks(train, 1, device, f"{folder}/unbroken", (), False)[0]
        stopped, _ = on_ranks(train, 1, device, folder, (0,), False)[0]
        gap = float((on_ranks(train, 1, device, folder, (), True)[0][1] - unbroken).abs().max())
    return Outcome(
        stopped < 4 and gap == 0, f"stopped after step {stopped}; the restart ends {gap:.2g} from the unbroken run"
    )
