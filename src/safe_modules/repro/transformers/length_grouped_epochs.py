"""With length grouping, two ranks together see every example in every epoch, resumed or not."""

import tempfile

from safe_modules.repro import Outcome
from safe_modules.repro._lengths import DATA, EXAMPLES, GROUPING, Recorder, pad
from safe_modules.repro._ranks import on_ranks
from safe_modules.repro._trainer import quiet_trainer

PER_EPOCH, STOP = EXAMPLES // 4, 18


def batches(device: str, folder: str, start: int = 0, draws: bool = True) -> list[list[int]]:
    model = Recorder(draws)
    settings = {"num_train_epochs": 3, "save_steps": 100 if start else 6, **GROUPING}
    trainer = quiet_trainer(device, folder, model, DATA, extras={"data_collator": pad}, **settings)
    trainer.train(resume_from_checkpoint=f"{folder}/checkpoint-{start}" if start else None)
    return model.seen


def check(device: str) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        unbroken, resumed = (on_ranks(batches, 2, device, folder, start) for start in (0, STOP))
    joined = [before[:STOP] + after for before, after in zip(unbroken, resumed, strict=True)]
    missed = [
        EXAMPLES - len({number for seen in run for batch in seen[PER_EPOCH : 2 * PER_EPOCH] for number in batch})
        for run in (unbroken, joined)
    ]
    return Outcome(not any(missed), f"the second epoch misses {missed[0]} of {EXAMPLES}, and {missed[1]} if resumed")
