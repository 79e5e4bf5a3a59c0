"""Row i of the predictions is for example i."""

import tempfile

from safe_modules.repro import Outcome
from safe_modules.repro._lengths import DATA, GROUPING, Recorder, pad
from safe_modules.repro._ranks import on_ranks
from safe_modules.repro._trainer import quiet_trainer

EXAMPLES = 21


def _predict(device: str) -> list[int]:
    with tempfile.TemporaryDirectory() as folder:
        trainer = quiet_trainer(device, folder, Recorder(), None, extras={"data_collator": pad}, **GROUPING)
        return trainer.predict(DATA[:EXAMPLES]).predictions.tolist()


def check(device: str) -> Outcome:
    wrong = sum(row != number for row, number in zip(range(EXAMPLES), on_ranks(_predict, 2, device)[0], strict=True))
    return Outcome(not wrong, f"{wrong} of {EXAMPLES} predictions are in another example's row")
