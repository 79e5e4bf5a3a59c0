"""A job on several nodes or tasks: each runs its command once into a part of one folder, which is judged later.

The folder need not be shared, so no part counts on hearing from another. It holds `store`, and a `part-*` for each
command, with its ranks' traces and, once it is over, its `ending`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import random
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from safe_modules._check import encoding, launchers
from safe_modules._check import records as r
from safe_modules._check.job import CannotCheck, Job
from safe_modules._check.judges import hang
from safe_modules._check.replay.plan import Replay, plan
from safe_modules._check.supervisor import Supervisor
from safe_modules._check.trace import Reader, Run
from safe_modules._check.verdicts import Report, judge_run, replayed, report_of_one_run, why_unobserved
from safe_modules._probes.deadlock import PEER_HAS_GONE

_PART, _ENDING, _STORE = "part-", "ending", "store"
_UNFINISHED = "is still being recorded, or its check was killed"


def prepare(folder: Path) -> Path:
    """The command can write there, so it must hold nothing of the user's."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        strangers = [each.name for each in folder.iterdir() if not each.name.startswith(_PART) and each.name != _STORE]
    except OSError as error:
        raise CannotCheck(f"cannot record to {folder}: {error.strerror}") from None
    # A part that failed may be of this job, and have ended before this one began.
    with _reading(folder):
        is_used = any(not each.error for each in _endings(folder))
    if strangers or is_used:
        raise CannotCheck(f"{folder} already holds {strangers[0] if strangers else 'a recording'}. Give a new folder")
    return folder.resolve()


def record(
    job: Job, command: Sequence[str], steps: int, memory: int, timeout: float, show: Callable[[str], None]
) -> Run:
    assert job.recording is not None
    part = Path(tempfile.mkdtemp(prefix=_PART, dir=job.recording))
    shutil.copymode(job.recording, part)  # A colleague may be the one who judges it.
    orders = r.Orders(steps, random.getrandbits(32), memory, store_in=str(job.recording))
    try:
        run = Supervisor(job, orders, show, timeout).run(command, is_patched=False, part=part)
        ending = r.Ending(steps, run.ran_to_its_end, run.is_deadlocked, run.has_timed_out, run.error, run.output)
        if refused := launchers.what_was_refused(part):
            ending.error = ending.error and launchers.why_refused(refused)
        elif not ending.error and not any(part.glob("*.trace")):
            ending.error = "started no Python process that was seen to train with torch"
    finally:
        for each in part.iterdir():
            if each.suffix != ".trace":
                shutil.rmtree(each) if each.is_dir() else each.unlink()
    (part / "new").write_bytes(encoding.HEADER + encoding.encode(ending))
    (part / "new").replace(part / _ENDING)
    return _conclude(run, [ending])


def load(folder: Path) -> Run:
    """The parts may lie at any depth, as when each node's folder was copied into this one."""
    with _reading(folder):
        reader, endings = Reader(folder), _endings(folder)
        run = Run(folder, folder, reader.read())
    if not run.ranks and not endings:
        raise CannotCheck(f"{folder} holds no recording. Make one with --record")
    if (rank := reader.rank_in_two_parts()) is not None:
        raise CannotCheck(f"{folder} holds more than one job: rank {rank} is there twice")
    if len(endings) < len(list(folder.rglob(f"{_PART}*/"))):
        endings.append(r.Ending(min((each.limit for each in endings), default=1 << 30), error=_UNFINISHED))
    return _conclude(run, endings)


def judge(run: Run, names: Collection[str], job: Job | None, timeout: float, show: Callable[[str], None]) -> Report:
    """With a `job`, the replay is made in it, and so the recording's code is run."""

    def replay() -> Replay:
        if job is None:
            return dataclasses.replace(
                plan(run), why_not="it needs --replay, which runs the model's code from the folder"
            )
        own = dataclasses.replace(run, folder=job.new_folder("run"), layers=job.new_folder("layers"))
        _link_stores(run.folder, own.folder)
        return replayed(job, own, timeout, show)

    error = why_unobserved(run)
    return report_of_one_run(run, judge_run(run, error, names, replay), error, "one run was recorded")


def _link_stores(folder: Path, into: Path) -> None:
    (into / _STORE).mkdir()
    for file in folder.rglob(f"{_STORE}/*"):
        with contextlib.suppress(FileExistsError):  # Files are named for their content.
            (into / _STORE / file.name).symlink_to(file.absolute())


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise CannotCheck(f"cannot read the recording in {folder}: {error}") from None


def _endings(folder: Path) -> list[r.Ending]:
    found = []
    for path in sorted(folder.rglob(f"{_PART}*/{_ENDING}")):
        header, _, line = path.read_bytes().partition(b"\n")
        encoding.check_header(header)
        if not isinstance(ending := encoding.decode(line), r.Ending):
            raise ValueError(f"{path} is no ending")
        found.append(ending)
    return found


def _conclude(run: Run, endings: list[r.Ending]) -> Run:
    """The part that ends first kills its ranks, and their peers then fail. That is our doing."""
    has_hung = any(each.is_deadlocked or each.has_timed_out for each in endings)
    limit = min(each.limit for each in endings)
    is_complete = bool(run.trainers) and run.step_count >= limit
    for trace in run.ranks:
        if trace.failure and PEER_HAS_GONE.search(trace.failure.traceback) and (has_hung or is_complete):
            trace.failure, trace.has_ended, trace.waiting = None, False, trace.last_wait
    run.is_deadlocked = any(each.is_deadlocked for each in endings) or (
        has_hung and hang.is_deadlocked(run.ranks, math.inf)
    )
    run.ran_to_its_end = all(each.ran_to_its_end for each in endings)
    worst = max(endings, key=lambda each: (each.has_timed_out, bool(each.error)))
    if not run.blame_the_first_failure():
        run.error, run.output = ("", "") if run.is_deadlocked or is_complete else (worst.error, worst.output)
    return run
