"""`safe-modules explain`. It runs where a log is read, so it needs nothing but the standard library."""

from __future__ import annotations

import argparse
import contextlib
import difflib
import gzip
import itertools
import json
import os
import sys
import zlib
from pathlib import Path
from typing import Any

from safe_modules._runtime.events import spell_ranks
from safe_modules.cli import UsageError, report_summary
from safe_modules.cli.log_search import Findings, search
from safe_modules.cli.output import fit, print_block
from safe_modules.engine.fix import Fix
from safe_modules.fixes import CATALOGUE, REPAIRED

_RECORDS = {fix.id: fix for fix in (*CATALOGUE, *REPAIRED)}
_GZIP, _OTHER_COMPRESSION = b"\x1f\x8b", (b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PK\x03\x04")
_WHAT_A_WATCHER_SHOWS = {
    "torch.stalled-ranks": "Before the time-out, this watcher would have shown each rank's line and step, whom they "
    "waited for, and any loader that ran out.",
    "torch.unit-order": "This watcher would have shown the step, and the module that each side ran.",
    "torch.non-finite-weights": "If the weights became NaN, this watcher would have shown the first step and rank.",
}
_ADVICE = {
    "loss scale already at minimum": "The gradients overflow at any scale, so the forward itself is not finite. A "
    "model that was trained in bf16 often overflows in fp16: use bf16.",
}
_NOUNS = {"repairs": "repair", "refuses": "refusal", "warns": "warning", "notes": "note"}


def main(arguments: argparse.Namespace) -> int:
    name = arguments.log
    if name.lower() in _RECORDS and not os.path.exists(name):
        record = _describe(_RECORDS[name.lower()])
        print(json.dumps(record, indent=2)) if arguments.json else _print_fault(record)
        return 0
    path = Path(os.path.expanduser(name))
    try:
        if name not in ("", "-") and path.is_dir():
            return _explain_report(path, arguments.json)
        findings = _read_log(name, path)
    except BrokenPipeError:  # From printing, not from reading.
        raise
    except (OSError, zlib.error) as error:
        nearest = difflib.get_close_matches(name.lower()[:200], _RECORDS, n=1)
        hint = f". Did you mean the fix {nearest[0]}?" if nearest else ""
        raise UsageError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}{hint}") from None
    return _explain_log(findings, arguments.json)


# A log.


def _read_log(name: str, path: Path) -> Findings:
    if name == "-" and (sys.stdin is None or sys.stdin.isatty()):
        raise UsageError("give a report's folder, a log file or a fix id, or pipe a log in")
    log: Any
    with contextlib.nullcontext(sys.stdin.buffer) if name == "-" else path.open("rb") as log:
        if log.peek(8).startswith(_OTHER_COMPRESSION):
            raise UsageError(f"{name} is compressed, and not with gzip. Unpack it, or pipe it in unpacked")
        return search(_Unpacked(log) if log.peek(2).startswith(_GZIP) else log, _RECORDS.values())


class _Unpacked:
    """A job that was killed leaves its gzip unfinished, or a scheduler adds plain lines to it."""

    def __init__(self, packed: Any) -> None:
        self._file = gzip.GzipFile(fileobj=packed)

    def read(self, size: int) -> bytes:
        unpacked = bytearray()
        try:
            while len(unpacked) < size and not self._file.closed and (piece := self._file.read1(size)):
                unpacked += piece
        except (EOFError, gzip.BadGzipFile) as error:
            print(f"safe-modules explain: the log is read only up to here: {error}", file=sys.stderr)
            self._file.close()
        return bytes(unpacked)


def _explain_log(findings: Findings, as_json: bool) -> int:
    faults = [
        {"id": fix.id, "line": line, "text": text, **_describe(fix), "ours": False}
        for fix, line, text in sorted(findings.symptoms, key=lambda sighting: sighting.line)
    ]
    candidates = [
        {"id": fix.id, "line": line, "text": text, **_describe(fix), "ours": False, "candidate": True}
        for fix, line, text in sorted(findings.candidates, key=lambda sighting: sighting.line)
    ]
    ours: list[dict[str, Any]] = [
        {
            "id": fix_id or "safe_modules",
            "line": each.line,
            "text": each.text,
            "ranks": sorted(each.ranks),
            "ours": True,
        }
        for fix_id, each in findings.ours.items()
    ]
    ours = [(_describe(_RECORDS[row["id"]]) if row["id"] in _RECORDS else {}) | row | {"action": ""} for row in ours]
    if as_json:
        print(json.dumps(faults + candidates + ours, indent=2))
        return int(bool(faults))
    for row in faults:
        _print_fault(row)
        print()
    for (line, text), rows in itertools.groupby(candidates, lambda row: (row["line"], row["text"])):
        _print_candidates(line, text, list(rows))
        print()
    if not faults and not candidates:
        print(fit("No known symptom. Many faults are silent: see safe-modules doctor."), end="\n\n" if ours else "\n")
    if ours:
        print("What safe_modules logged")
    for row in ours:
        lines = [f"Line {row['line']}: {row['text']}", *([f"Unpatched: {row['symptom']}"] if "symptom" in row else [])]
        print_block(row["id"] + (f", on {spell_ranks(row['ranks'])}" if row["ranks"] else ""), lines, indent=2)
    return int(bool(faults))


def _print_candidates(line: int, text: str, rows: list[dict[str, Any]]) -> None:
    lines = [f"Line {line}: {text}"]
    for row in rows:
        lines.append(f"Candidate {row['id']}: {row['symptom']}")
        lines += [_WHAT_A_WATCHER_SHOWS[row["id"]]] if row["id"] in _WHAT_A_WATCHER_SHOWS else []
    lines += [advice for words, advice in _ADVICE.items() if words in text]
    if any(row["id"] in _WHAT_A_WATCHER_SHOWS for row in rows):
        lines.append("To turn the watchers on, call safe_modules.patch_all() on every rank, or use safe-modules run.")
    else:
        lines.append("To tell, run the job with safe-modules run: a fix logs a line if it acts.")
    print_block("This error has several causes, and the log does not show which", lines)


def _describe(fix: Fix) -> dict[str, Any]:
    patch = f"Call safe_modules.patch_all() on every rank, or launch with safe-modules run. The fix: {fix.remedy}"
    return {
        "id": fix.id,
        "symptom": fix.symptom,
        "cause": fix.cause,
        "action": patch if fix.hooks else fix.remedy,
        "affected": fix.affected,
        "links": list(fix.links),
    }


def _print_fault(row: dict[str, Any]) -> None:
    fields = {f"Line {row['line']}": row["text"]} if "line" in row else {}
    fields |= {
        "Symptom": row["symptom"],
        "Cause": row["cause"],
        "What to do": row["action"],
        "Affects": row["affected"],
    }
    print_block(row["id"], [f"{label}: {text}" for label, text in fields.items()] + row["links"])


# A report.


def _explain_report(folder: Path, as_json: bool) -> int:
    records, unreadable = report_summary.read(folder)
    if not records:
        reason = next((f"{name}: {why}" for name, why in unreadable.items()), "safe-modules run --report DIR keeps one")
        raise UsageError(f"found no report in {folder}: {reason}")
    changing = {fix.id for fix in CATALOGUE if fix.changes_results}
    attempts = [report_summary.summary(attempt, changing) for attempt in report_summary.attempts(records)]
    if as_json:
        print(json.dumps({"attempts": attempts, "unreadable": unreadable}, indent=2))
    else:
        for number, attempt in enumerate(attempts, 1):
            print(end="\n" * (number > 1))
            _print_attempt(number, attempt)
        for name, reason in unreadable.items():
            print(fit(f"Cannot read {name}: {reason}"))
    return int(any(attempt["differences"] for attempt in attempts))


def _print_attempt(number: int, attempt: dict[str, Any]) -> None:
    about = [
        ", ".join(f"{name} {version}" for name, version in attempt["versions"].items() if version),
        "Fixes: " + ", ".join(f"{count} {state}" for state, count in attempt["states"].items()),
    ]
    if attempt["unfinished_ranks"]:
        about.append(f"No exit recorded, as after a kill or while it runs: {spell_ranks(attempt['unfinished_ranks'])}")
    if attempt["missing_ranks"]:
        about.append(f"No file, so unpatched or on another disk: {spell_ranks(attempt['missing_ranks'])}")
    print_block(f"Attempt {number}: {spell_ranks(attempt['ranks'])}, from {_time(attempt['started'])}", about)

    print("\nWhat fired" if attempt["fired"] else "\nNothing fired.")
    for row in attempt["fired"]:
        count = f"{'' if row['count_is_exact'] else 'at least '}{row['count']} {_NOUNS.get(row['kind'], 'event')}"
        heading = f"{row['id'] or 'safe_modules'}: {count}{'s' * (row['count'] != 1)} on {spell_ranks(row['ranks'])}"
        first = ", ".join(filter(None, [f"First at {_time(row['first'])}", row["where"]]))
        print_block(heading, ": ".join(filter(None, [first, row["message"]])).split("\n"), indent=2)
    if attempt["fired"]:
        print("\nResults that changed" if attempt["changed_results"] else "\nNo result changed.")
    for fix_id in attempt["changed_results"]:
        print_block(fix_id, [f"Unpatched: {_RECORDS[fix_id].symptom}"], indent=2)
    if attempt["problems"]:
        print("\nFixes that could not act")
    for row in attempt["problems"]:
        print_block(f"{row['id']}: {row['state']} on {spell_ranks(row['ranks'])}", [row["detail"]], indent=2)
    if attempt["differences"]:
        print("\nRanks that differ")
    names_by_split: dict[str, list[str]] = {}
    for row in attempt["differences"]:
        split = "; ".join(f"{value} in {spell_ranks(ranks)}" for value, ranks in row["ranks"].items())
        names_by_split.setdefault(split, []).append(row["name"])
    for split, names in names_by_split.items():
        print(fit(f"{', '.join(names)}: {split}", indent=2))


def _time(stamp: str) -> str:
    return f"{stamp[:19].replace('T', ' ')} UTC"
