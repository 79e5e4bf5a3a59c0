"""Keeps a job's stored losses comparable when a resume turns a fix of the loss on or off.

Trainer compares each `eval_loss` with the best so far, and deletes checkpoints by the result. Only one scale is known
whichever fixes are on: that of the unpatched library. So each stored figure is kept with what stock would have
reported. Before it meets a figure from other fixes, it is rescaled so that the two compare as stock's would.

Trainer's own files hold the figure on that scale, since the job that resumes from them may not have safe_modules.
"""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch.optim.lr_scheduler import ReduceLROnPlateau

from safe_modules._runtime.events import Reporter, no_way_back
from safe_modules._runtime.state import Slot
from safe_modules.fixes.saves import _disk, _manifest, _names

FILE, VERSION = f"{_disk.OUR_PREFIX}loss_history.json", 2
SCALE, WEIGHTING = "transformers.loss-scale", "transformers.uneven-eval-loss"
_EFFECTS = {SCALE: "the loss, the gradient and eval_loss", WEIGHTING: "eval_loss"}

_user = Reporter()
_histories: Slot[History] = Slot("loss_history")
"""By a Trainer's callback handler, which is all that a callback's event knows of it."""


class Figure(NamedTuple):
    on_stock: float | None
    """`None` if that was not recorded."""

    fixes: list[str]
    """Those that were on when it was measured."""


class History:
    def __init__(self, fixes: list[str]) -> None:
        self._fixes = [fix for fix in _EFFECTS if fix in fixes]
        self._changed_by: set[str] = set()
        self._figures: dict[float, Figure] = {}
        self.loaded: dict[float, float] = {}
        """Our figure for each that Trainer has loaded from its own files."""
        self._logged: dict[float, float] = {}
        """Stock's figure for each of ours in the log."""
        self._checkpoint: str | None = None
        self._earlier_fixes = self._fixes
        self._earlier_is_recorded = True
        self._gradient_was_larger = False
        self.evaluation_begins()

    def resume_from(self, checkpoint: str) -> None:
        self._checkpoint = checkpoint
        record, listing = _read(Path(checkpoint)), _manifest.read_if_sound(Path(checkpoint, _manifest.NAME))
        if record is not None:
            self._earlier_fixes, dropped = record["fixes"], record["changed_by"]
            self._figures = {value: Figure(on_stock, fixes) for value, on_stock, fixes in record["figures"]}
            if record["version"] > 1:  # Beside version 1, Trainer's files hold ours.
                self.loaded = {on_stock: value for value, on_stock, _ in record["figures"] if on_stock is not None}
                self._logged = dict(record["logged"])
                self.loaded |= {on_stock: value for value, on_stock in self._logged.items()}
        else:
            self._earlier_fixes = [fix for fix in _EFFECTS if listing and fix in listing.fixes]
            self._earlier_is_recorded = not listing or listing.libraries.get("safe_modules") != "0.1.0"
            dropped = [] if self._earlier_is_recorded else self._earlier_fixes
        self._changed_by = {fix for fix in dropped if fix in self._fixes and record is not None}
        self._gradient_was_larger = SCALE not in self._earlier_fixes
        for fix in (fix for fix in dropped if fix not in self._fixes):
            _user.tell(
                f"{checkpoint} was written with {fix} on, and it is off now. From here on {_EFFECTS[fix]} "
                f"{'are' if fix == SCALE else 'is'} as in an unpatched job, and may not be comparable with the log "
                "so far. To finish the job as it began, turn the fix on again."
            )

    def gradient_is_divided(self, factor: float) -> None:
        self._changed_by.add(SCALE)
        if not self._gradient_was_larger or self._checkpoint is None:
            return
        self._gradient_was_larger = False
        if any(_names.kind_of(name) == "optimizer" for name in _disk.walk(Path(self._checkpoint))):
            _user.tell(
                f"{self._checkpoint} has no record of {SCALE}. If its optimizer state is from an unpatched job, the "
                f"loss and the gradients there were {factor:g} times as large as from here on, so steps may be "
                "smaller until it adapts. To finish such a job as it began, set "
                f"SAFE_MODULES_DISABLE={SCALE},{WEIGHTING}."
            )

    def evaluation_begins(self) -> None:
        self._divisor = 1
        self._unweighted: float | None = None
        self._applied = self._fixes

    def evaluation_is_not_divided(self) -> None:
        """The fix is on but leaves this model alone, which it may not have done before a resume."""
        self._applied = [fix for fix in self._fixes if fix != SCALE]

    def evaluation_is_divided(self, factor: int) -> None:
        self._divisor = factor
        self._changed_by.add(SCALE)

    def evaluation_is_weighted(self, unweighted: float) -> None:
        self._unweighted = unweighted
        self._changed_by.add(WEIGHTING)

    def evaluation_ended(self, trainer: Any, name: str, loss: float) -> None:
        if name.removeprefix("eval_") != (trainer.args.metric_for_best_model or "").removeprefix("eval_"):
            return
        on_stock = (loss if self._unweighted is None else self._unweighted) * self._divisor
        if not (math.isfinite(loss) and math.isfinite(on_stock) and loss and on_stock):
            return
        kept, self._logged[loss] = {}, on_stock
        for owner, attribute, best in _stored_bests(trainer.state, trainer.lr_scheduler):
            figure = self._figure(best)
            if figure.fixes != self._applied and figure.on_stock is not None:
                rescaled = figure.on_stock * (loss / on_stock)
                if rescaled != best:
                    setattr(owner, attribute, rescaled)
                    self._tell_of_rescaling(name, figure, best, rescaled)
                best = rescaled
            kept[best] = figure
        self._figures = {loss: Figure(on_stock, self._applied)} | kept

    def _tell_of_rescaling(self, name: str, figure: Figure, best: float, rescaled: float) -> None:
        changed = " and ".join(fix for fix in _EFFECTS if (fix in figure.fixes) != (fix in self._applied))
        _user.warn(
            f"{name} is on another scale than before the resume, since {changed} came on or off. The best so far, "
            f"{best:.6g}, is compared as {rescaled:.6g}, so that only a better model replaces it. Earlier figures in "
            "the log keep their scale.",
            topic=f"{self._checkpoint} {name}",
        )

    def _figure(self, value: float) -> Figure:
        """One that we have not seen is from before the resume."""
        is_stocks = self._earlier_is_recorded or not self._earlier_fixes
        return self._figures.get(value) or Figure(value if is_stocks else None, self._earlier_fixes)

    @contextlib.contextmanager
    def bests_on_stocks_scale(self, trainer: Any) -> Iterator[list[tuple[float, Figure]]]:
        """For the length of a save. Yields our figures. The log follows, since scripts look the best up in it."""
        stored, log = _stored_bests(trainer.state, trainer.lr_scheduler), trainer.state.log_history
        bests = [(owner, attribute, best, self._figure(best)) for owner, attribute, best in stored]
        try:
            trainer.state.log_history = _converted(log, trainer.args, self._logged)
            for owner, attribute, best, figure in bests:
                setattr(owner, attribute, best if figure.on_stock is None else figure.on_stock)
            yield [(best, figure) for _, _, best, figure in bests]
        finally:
            log += trainer.state.log_history[len(log) :]
            trainer.state.log_history = log
            for owner, attribute, best, _ in bests:
                setattr(owner, attribute, best)

    def save(self, trainer: Any, ours: list[tuple[float, Figure]], folder: str) -> None:
        """A job whose numbers are all stock's gets no file."""
        figures = [(best, *figure) for best, figure in ours]
        if self._changed_by or any(best != on_stock for best, on_stock, _ in figures):
            record = {
                "version": VERSION,
                "best_metric": trainer.state.best_metric and float(trainer.state.best_metric),
                "fixes": self._fixes,
                "changed_by": sorted(self._changed_by),
                "figures": figures,
                "logged": list(self._logged.items()),
            }
            with no_way_back():  # A full disk stops the save, as it would at Trainer's first file.
                Path(folder).mkdir(parents=True, exist_ok=True)
                Path(folder, FILE).write_text(json.dumps(record), encoding="utf-8")


def begin(trainer: Any, fixes: list[str]) -> History:
    return _histories.set(trainer.callback_handler, History(fixes))


def history_of(trainer: Any) -> History:
    return _histories.ensure(trainer.callback_handler, lambda: History([]))


def restore_bests(handler: Any, args: Any, state: Any) -> None:
    """Put our figures in the place of those that a resume has loaded."""
    if (history := _histories.get(handler)) is not None and history.loaded:
        state.log_history[:] = _converted(state.log_history, args, history.loaded)
        for owner, attribute, best in _stored_bests(state, handler.lr_scheduler):
            if best in history.loaded:
                setattr(owner, attribute, history.loaded[best])


def _converted(log: list[dict[str, Any]], args: Any, figures: dict[float, float]) -> list[dict[str, Any]]:
    name = f"eval_{(args.metric_for_best_model or '').removeprefix('eval_')}"
    return [each | {name: figures[each[name]]} if figures and each.get(name) in figures else each for each in log]


def _stored_bests(state: Any, scheduler: Any) -> Iterator[tuple[Any, str, float]]:
    """Where the best figure is kept: for checkpoints and early stopping, and for a schedule that follows it."""
    scheduler = getattr(scheduler, "scheduler", scheduler)
    follows_it = isinstance(scheduler, ReduceLROnPlateau) or type(scheduler).__module__.startswith("transformers.")
    for owner, attribute in [(state, "best_metric"), *[(scheduler, "best")] * follows_it]:
        if isinstance(best := getattr(owner, attribute, None), float) and math.isfinite(best):
            yield owner, attribute, float(best)


def _read(folder: Path) -> dict[str, Any] | None:
    """`None` if there is none, or if it was left behind when a job without us saved over its checkpoint."""
    try:
        record = json.loads((folder / FILE).read_bytes())
        if record["version"] > VERSION:
            raise ValueError(f"it has format {record['version']}, and this safe_modules reads up to {VERSION}")
        best = json.loads((folder / "trainer_state.json").read_bytes()).get("best_metric")
        return record if record["best_metric"] == best else None
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError) as error:
        _user.tell(
            f"{folder / FILE} cannot be read, so its checkpoint's losses are taken for unpatched ones ({error}). "
            "Check that the best checkpoint is the one that you expect."
        )
        return None
