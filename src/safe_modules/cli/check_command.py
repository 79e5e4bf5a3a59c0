"""`safe-modules check`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import shlex
import shutil
import signal
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safe_modules.cli import UsageError, allowed
from safe_modules.cli.output import fit, printable, width

if TYPE_CHECKING:
    from safe_modules._check.job import Job
    from safe_modules._check.judges import Finding
    from safe_modules._check.procedure import Request
    from safe_modules._check.verdicts import Report
    from safe_modules.cli.gate import Gate

_CHANGES = {True: "changes", False: "no change", None: "not checked"}
_NAME_WIDTH, _VERDICT_WIDTH = 11, 13
_SECONDS_BETWEEN_LINES = 10
_NOT_WITH = {
    "": ("replay",),
    "record": ("judge", "replay", "resume_command", "only", "require", "ignore", "json"),
    "judge": ("command", "resume_command", "steps", "memory"),
}


def main(arguments: argparse.Namespace) -> int:
    if sys.platform != "linux" and (arguments.replay or not arguments.judge):
        raise UsageError("this command needs Linux")
    from safe_modules._check.job import CannotCheck, CannotIsolate

    gate = _gate(arguments)
    try:
        if arguments.record:
            return _record(arguments)
        report = _judge(arguments, gate) if arguments.judge else _check(arguments, gate)
    except CannotIsolate as error:
        again = shlex.join(["safe-modules", "check", "--in-place", *arguments.words[1:]])
        raise UsageError(
            f"{error}. This works here, but lets the job overwrite or rotate real checkpoints, so point its output at "
            f"a new folder first: {again}"
        ) from None
    except CannotCheck as error:
        raise UsageError(error) from None
    if arguments.json:
        print(json.dumps(as_json(report, gate), indent=2))
    elif not report.error:
        print(as_text(report, gate))
    if report.error:
        _show_failure(report)
        return 2
    return int(bool(gate.failures(report.as_it_is, report.patching.changes_run)))


@contextlib.contextmanager
def _job(arguments: argparse.Namespace, recording: Path | None = None) -> Iterator[tuple[Job, Callable[[str], None]]]:
    from safe_modules._check.job import Job

    job = Job(is_in_place=arguments.in_place, recording=recording)
    with _one_interrupt() as no_more_interrupts, job, _progress() as show:
        try:
            yield job, show
        finally:
            no_more_interrupts()


def _check(arguments: argparse.Namespace, gate: Gate) -> Report:
    from safe_modules._check.procedure import Procedure

    request = dataclasses.replace(_request(arguments), only=gate.only)
    with _job(arguments) as (job, show):
        return Procedure(job, request, show).carry_out()


def _record(arguments: argparse.Namespace) -> int:
    from safe_modules._check import recorded
    from safe_modules._check.procedure import LEAST_STEPS

    request = _request(arguments)
    with _job(arguments, recorded.prepare(Path(arguments.record))) as (job, show):
        run = recorded.record(job, request.command, request.steps or LEAST_STEPS, request.memory, request.timeout, show)
    if run.error:
        apart = " Each command's writes are kept apart, so ranks that read each other's files need --in-place."
        lines = map(printable, run.output.expandtabs().splitlines())
        last = fit(f"safe-modules check: the command {run.error}.{apart * (not arguments.in_place)}")
        print(*lines, last, sep="\n", file=sys.stderr)
        return 2
    then = shlex.join(["safe-modules", "check", "--judge", arguments.record])
    print(fit(f"Recorded. Once every node or task has finished, run: {then}"), file=sys.stderr)
    return 0


def _judge(arguments: argparse.Namespace, gate: Gate) -> Report:
    from safe_modules._check import recorded

    run = recorded.load(Path(arguments.judge))
    with _job(arguments) if arguments.replay else contextlib.nullcontext((None, print)) as (job, show):
        return recorded.judge(run, gate.only, job, arguments.timeout, show)


def _gate(arguments: argparse.Namespace) -> Gate:
    from safe_modules.cli.gate import Gate

    mode = "record" if arguments.record else "judge" if arguments.judge else ""
    if misplaced := [name for name in _NOT_WITH[mode] if getattr(arguments, name)]:
        option = "a command" if misplaced[0] == "command" else f"--{misplaced[0].replace('_', '-')}"
        raise UsageError(f"{option} does not go with --{mode}" if mode else f"{option} goes only with --judge")
    only, required, ignored = (
        tuple(name.strip() for each in getattr(arguments, option) for name in each.split(","))
        for option in ("only", "require", "ignore")
    )
    try:
        return Gate(only or Gate.only, required, ignored)
    except ValueError as error:
        raise UsageError(error) from None


def _request(arguments: argparse.Namespace) -> Request:
    from safe_modules._check import launchers, limits
    from safe_modules._check.procedure import Request

    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command or not command[0]:
        raise UsageError("give a command, as in: safe-modules check -- torchrun --nproc-per-node 2 train.py")
    for name in ("steps", "memory", "timeout"):
        if (value := getattr(arguments, name)) is not None and not 0 < value < 1e9:
            raise UsageError(f"--{name} must be a number above 0 and below a billion, not {value:g}")
    try:
        resume_command = None if arguments.resume_command is None else shlex.split(arguments.resume_command) or [""]
    except ValueError as error:
        raise UsageError(f"--resume-command: {str(error).lower()}") from None
    for each in filter(None, (command, resume_command)):
        if reason := launchers.why_out_of_reach(each, is_a_part=bool(arguments.record)):
            raise UsageError(reason)
        if shutil.which(each[0]) is None:
            raise UsageError(f"cannot run {each[0]!r}: there is no such program")
    allowed()  # A mistake in our variables would otherwise show only once the first run is over.
    memory = int(arguments.memory * 1e9) if arguments.memory else limits.free_memory()
    return Request(command, memory, arguments.timeout, resume_command, arguments.steps)


@contextlib.contextmanager
def _one_interrupt() -> Iterator[Callable[[], None]]:
    """The first signal unwinds the check. No other may cut short the removal of its processes and files."""
    is_unwinding = False

    def no_more() -> None:
        nonlocal is_unwinding
        is_unwinding = True

    def interrupt(number: int, _: object) -> None:
        if not is_unwinding:
            no_more()
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    heeded = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) != signal.SIG_IGN]
    previous = {number: signal.signal(number, interrupt) for number in (signal.SIGINT, *heeded)}
    try:
        yield no_more
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """On a terminal, one line that is rewritten. In a log, a line for each run, and one now and then."""
    start, last_title, last_time = time.monotonic(), "", 0.0

    def show(news: str) -> None:
        nonlocal last_title, last_time
        title, now = news.partition(":")[0], time.monotonic()
        line = f"[{now - start:3.0f} s] {news}"
        if sys.stderr.isatty():
            print(f"\r\x1b[K{line[: width() - 1]}", end="", file=sys.stderr, flush=True)
        elif title != last_title or now - last_time > _SECONDS_BETWEEN_LINES:
            last_title, last_time = title, now
            print(line, file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        with contextlib.suppress(OSError):  # The terminal has hung up.
            print("\r\x1b[K" * sys.stderr.isatty(), end="", file=sys.stderr, flush=True)


def _cure(report: Report, name: str) -> str:
    finding, patched = report.as_it_is[name], report.patched[name]
    is_cured = finding.verdict == "wrong" and patched.verdict == "verified" and report.patching.fired
    return "Call safe_modules.patch_all(): this check then passes." if is_cured else finding.cure


def as_json(report: Report, gate: Gate) -> dict[str, Any]:
    checks = [
        {
            "name": name,
            "verdict": finding.verdict,
            "detail": finding.detail,
            "cause": finding.cause,
            "cure": _cure(report, name),
            "kinds": finding.kinds,
            "accepted": gate.accepts(name, finding),
            "patched": report.patched[name].verdict,
            "patched_detail": report.patched[name].detail,
        }
        for name, finding in report.as_it_is.items()
    ]
    patching = report.patching
    return {
        "checks": checks,
        "patching": {"changes_run": patching.changes_run, "fired": patching.fired, "detail": patching.detail},
        "failed": gate.failures(report.as_it_is, patching.changes_run),
        "ranks": report.ranks,
        "steps": report.steps,
        "error": report.error or None,
    }


def as_text(report: Report, gate: Gate) -> str:
    lines = []
    for name, finding in report.as_it_is.items():
        lines += _row(name, finding.verdict.replace("wrong", "WRONG"), finding.detail)
        lines += _row("", "  cause", finding.cause) + _row("", "  cure", _cure(report, name))
        lines += _row("", "  loses", ", ".join(finding.kinds))
        lines += _row("", "  accepted", "by --ignore" * gate.accepts(name, finding))
        if _is_news(patched := report.patched[name], finding):
            lines += _row("", "  patched", f"{patched.verdict}: {patched.detail}")
    if "patching" in gate.only:
        lines += _row("patching", _CHANGES[report.patching.changes_run], report.patching.detail)
        has_run = report.patching.changes_run is not None
        lines += _row("", "  fired", ", ".join(report.patching.fired) or "no fix" * has_run)
    unmet = [name for name in gate.failures(report.as_it_is, report.patching.changes_run) if name in gate.required]
    return "\n".join(lines + _row("required", "NOT MET", ", ".join(unmet)))


def _is_news(patched: Finding, finding: Finding) -> bool:
    return patched.verdict != finding.verdict and patched.verdict in ("wrong", "note")


def _row(name: str, verdict: str, text: str) -> list[str]:
    """A report is read as a table, so it is wrapped even in a pipe."""
    start = f"{name:{_NAME_WIDTH}}{verdict:{_VERDICT_WIDTH}}"
    encoding = sys.stdout.encoding or "utf-8"
    text = printable(text).encode(encoding, "backslashreplace").decode(encoding)
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    hanging = " " * (len(start) if width() >= 3 * len(start) else 2)
    return textwrap.wrap(text, width(), initial_indent=start, subsequent_indent=hanging, **options)


def _show_failure(report: Report) -> None:
    lines = [*map(printable, report.output.expandtabs().splitlines()), fit(f"safe-modules check: {report.error}.")]
    if report.patching.changes_run:
        fired = f" These fixes fired: {', '.join(report.patching.fired)}." * bool(report.patching.fired)
        lines.append(fit(f"{report.patching.detail[0].upper()}{report.patching.detail[1:]}.{fired}"))
    print(*lines, sep="\n", file=sys.stderr)
