"""Does a run that is restarted from its own checkpoint take the same next steps?"""

from __future__ import annotations

import dataclasses
import os
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from safe_modules._check import records as r
from safe_modules._check.judges import Finding, count, gravest, hang, not_checked, note, some, verified, wrong
from safe_modules._check.judges import comparison as c
from safe_modules._check.trace import STEPS_AFTER_A_SAVE, Run

_FILE_CLOCK_LAG = 0.01
_SHORT_EPOCHS = "but the epochs were cut short to reach a save, which may be the cause"
_ADVICE = {
    c.WEIGHTS: ("Not all weights are restored as they were.", "Save and load them all, in the dtype that is trained."),
    c.STATE: ("The optimizer's state is not restored.", "Save and load it, after the model is wrapped."),
    c.RATE: ("The schedule is not restored, or is a step off.", "Save it after its step(), and load its state."),
    c.BATCH: (
        "The place in the data, or what shuffles it, is not restored.",
        "Restore the epoch, the batches that were used, and each rank's random state.",
    ),
    c.RANDOM: ("The random state is not restored.", "Save and load that of each rank."),
    c.GRADIENT: (
        "Something else that the loss depends on is not restored, such as a teacher, a counter or a buffer.",
        "Add it to the checkpoint.",
    ),
}
_KINDS = {
    c.WEIGHTS: "resume.weights",
    c.STATE: "resume.optimizer",
    c.RATE: "resume.rate",
    c.GRADIENT: "resume.other",
    c.BATCH: "resume.batches",
    c.RANDOM: "resume.random",
}
"""The gravest first."""

KINDS = tuple(_KINDS.values())
PLACEHOLDERS = ("{checkpoint}", "{checkpoint_parent}")


@dataclass
class Restart:
    original: Run
    restarted: Run
    has_own_command: bool = False
    has_short_epochs: bool = False
    starts_alike: bool = True
    """Two runs from the start have the same first weights and batch."""

    @property
    def save(self) -> r.Save:
        return _last_saves(self.original)[0]


def with_the_checkpoint(command: Sequence[str], run: Run) -> list[str] | None:
    """The command with its placeholders filled in. `None` if it has any, and the save's path is not known."""
    saves = _last_saves(run)
    main = next((each for each in saves if each.has_optimizer), saves[-1])
    paths = {each.absolute for each in saves if each.line == main.line and each.absolute}
    for move in (move for trace in run.ranks for move in trace.moves):
        paths = {re.sub(rf"^{re.escape(move.source)}(?=/|$)", lambda _: move.target, each) for each in paths}  # noqa: B023
    if not paths:
        return None if any(each in word for word in command for each in PLACEHOLDERS) else list(command)
    path = main.absolute if main.is_whole else os.path.commonpath(list(paths))
    values = dict(zip(PLACEHOLDERS, (path, os.path.dirname(path)), strict=True))

    def filled(word: str) -> str:
        quoted = shlex.quote if re.search(r"\s", word) else str  # Such a word is a shell's script.
        return re.sub("|".join(map(re.escape, values)), lambda found: quoted(values[found[0]]), word)

    return list(map(filled, command))


def _last_saves(run: Run) -> list[r.Save]:
    """The last that the snapshot holds, or for a run in place the last of all."""
    return run.saves[max((updates for updates in run.saves if updates < run.paused_at), default=max(run.saves))]


def why_no_restart(run: Run, is_in_place: bool) -> str:
    """Empty if there is a checkpoint to restart from."""
    if trouble := run.trouble("steps"):
        return trouble
    if any(step.update.optimizer is None for trace in run.ranks for step in trace.steps):
        return "no step of a torch optimizer was seen"
    if not run.saves:
        reason = f"no save in {count(run.step_count, 'step')}"
        if run.ran_to_its_end:
            return f"{reason}, to the job's end"
        return f"{reason}; save sooner, or raise --steps{'. None is forced with --in-place' * is_in_place}"
    if run.paused_at < 0:
        return "no step followed the save"
    return "" if is_in_place or run.snapshot else "the checkpoint could not be copied to the temporary folder"


def judge(restart: Restart) -> Finding:
    original, restarted, save = restart.original, restart.restarted, restart.save
    saved = f"the save{f' of {save.path}' * bool(save.path)}{f' at {save.line}' * bool(save.line)}"
    if restarted.is_deadlocked and not restarted.steps_of_all:
        cure = "Load on every rank, and make the same collectives on all."
        return wrong(
            f"the restart hangs: {hang.whereabouts(restarted.ranks)}", "Only some ranks take part in the load.", cure
        )
    if not restarted.steps_of_all:
        return _judge_failure(restart, saved)
    if trouble := restarted.trouble("steps", "calls") or original.trouble("calls"):
        return not_checked(trouble)
    if len(restarted.trainers) != len(original.trainers):
        return not_checked(
            f"the restart has {count(len(restarted.trainers), 'rank')}, so its batches and shards differ"
        )
    if all(step.update.before == step.update.after for trace in original.trainers for step in trace.steps):
        return not_checked("the weights never change, so nothing shows where the restart took up")
    if (start := _start(original, restarted)) is None:
        return _judge_unmatched(restart, saved)
    steps = max(original.trainers, key=lambda trace: len(trace.steps)).steps
    taken = max(step.number for step in steps[:start])
    most = sum(step.number <= taken + STEPS_AFTER_A_SAVE for step in steps[start:])
    differences, compared = c.differences(original, start, restarted, most)
    later = max(step.number for step in steps[start : start + compared]) - taken
    extent = f"restarted after step {taken}, it took the same next {count(max(later, 1), 'step')}"
    if not differences:
        return verified(f"{extent}, bit for bit")
    by_what = {each.what: each for each in (*_later_rates(restart, start, most), *differences)}
    found = {what: _judge_difference(restart, by_what[what], taken) for what in _KINDS if what in by_what}
    if not found:
        return verified(f"{extent}, to within rounding")
    first, *others = [what for what in found if found[what].verdict == gravest(found.values()).verdict]
    detail = found[first].detail + f"; it also loses {' and '.join(others)}" * bool(others)
    return dataclasses.replace(found[first], detail=detail, kinds=tuple(_KINDS[each] for each in (first, *others)))


def _start(original: Run, restarted: Run) -> int | None:
    """The update of the original at which the restart took up. `None` if it shows nothing of any but the first."""
    firsts = {trace.rank: trace.steps[0].update for trace in restarted.trainers}
    aspects: list[Callable[[r.Update], object]] = [lambda update: update.before, lambda update: update.state]
    for aspect in aspects:
        matches = {
            position
            for trace in original.trainers
            for position, step in enumerate(trace.steps)
            if trace.rank in firsts
            and aspect(trace.steps[0].update) != aspect(step.update) == aspect(firsts[trace.rank])
        }
        if matches := {each for each in matches if each < original.steps_of_all}:
            return min(matches, key=lambda position: (position not in original.saves, position))
    return None


def _judge_unmatched(restart: Restart, saved: str) -> Finding:
    original, restarted = restart.original, restart.restarted
    difference, _ = c.first_difference(original, 0, restarted, 1)
    is_seeded = all(trace.steps[0].update.is_seeded for trace in original.trainers)
    first_save = min(save.time for saves in original.saves.values() for save in saves)
    has_loaded = any(trace.newest_load > first_save - _FILE_CLOCK_LAG for trace in restarted.ranks)
    if difference and difference.what == c.WEIGHTS and is_seeded and restart.starts_alike and has_loaded:
        evidence = f"restarted after {saved}, it has weights that it had at no step"
        return (wrong if restart.save.has_optimizer else note)(evidence, *_ADVICE[c.WEIGHTS])
    advice = "check the path in --resume-command" if restart.has_own_command else "give a --resume-command"
    return not_checked(f"run again after {saved}, it started over; {advice}")


def _judge_failure(restart: Restart, saved: str) -> Finding:
    restarted = restart.restarted
    if not restarted.error:
        return not_checked(f"run again after {saved}, it took no step")
    error = restarted.last_words
    evidence = f"run again after {saved}, it {restarted.error}: {error}"
    was_loading = re.search(r"(?m), in _?(load|set_\w*state_dict)\w*$", restarted.output)
    is_our_doing = restart.save.forced or restart.has_short_epochs or "background save" in restart.original.facts
    if was_loading and not (is_our_doing or restart.has_own_command or "FileNotFoundError" in error):
        return wrong(evidence, "It cannot load what it saved.", "Run it twice yourself to see the whole error.")
    return not_checked(evidence)


def _later_rates(restart: Restart, start: int, most: int) -> list[c.Difference]:
    """Once a step has differed, only the rate can still be compared."""
    ours, theirs = restart.original.trainers[0], restart.restarted.trainers[0]
    pairs = zip(ours.steps[start : start + most], theirs.steps, strict=False)
    return [c.Difference(c.RATE, ours.rank, *pair) for pair in pairs if c.rates_differ(*pair)][:1]


def _judge_difference(restart: Restart, difference: c.Difference, taken: int) -> Finding:
    what, rank, ours, theirs = difference
    cause, cure = _ADVICE[what]
    evidence = f"restarted after step {taken}, {what} of step {ours.number} differ{'s' * (not what.endswith('s'))}"
    if what == c.STATE:
        evidence += f" on rank {rank}, in {some(_keys_that_differ(difference))}"
    elif what == c.RATE:
        pairs = zip(theirs.update.rates, ours.update.rates, strict=False)
        evidence += ": {:.4g}, not {:.4g}".format(*next(pair for pair in pairs if pair[0] != pair[1]))
    else:
        evidence += f" on rank {rank}"
    if doubt := _doubt(restart, difference):
        return note(f"{evidence}; {doubt}", cause, cure)
    return wrong(evidence, cause, cure)


def _keys_that_differ(difference: c.Difference) -> list[str]:
    state, other = difference.ours.update.state, difference.theirs.update.state
    return sorted(key for key in state.keys() | other.keys() if state.get(key) != other.get(key))


def _doubt(restart: Restart, difference: c.Difference) -> str:
    if "background save" in restart.original.facts:
        return "but a thread saves, and may not have been done"
    if difference.what != c.WEIGHTS and (settings := sorted(restart.original.facts.intersection(r.INEXACT_RESUME))):
        return f"but the script sets {some(settings)}"
    if restart.has_short_epochs and difference.what == c.STATE and _keys_that_differ(difference) == ["settings"]:
        return _SHORT_EPOCHS  # A schedule may set the momentum too.
    if difference.what in (c.WEIGHTS, c.STATE):
        return ""
    if difference.what != c.RATE and not (restart.starts_alike and difference.ours.update.is_seeded):
        return "but no two runs of this job are alike, since it is not seeded"
    fresh = restart.original.trainers[0].steps[difference.theirs.number - 1]
    if difference.what == c.RATE and not c.rates_differ(fresh, difference.theirs):
        return ""  # The schedule has started over.
    if restart.has_short_epochs:
        return _SHORT_EPOCHS
    if restart.save.forced in ("epoch", "best"):
        return "but this save was forced inside an epoch"
    return ""
