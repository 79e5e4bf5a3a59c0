"""`safe-modules explain`. It runs where a log is read, so it needs nothing but the standard library."""

from __future__ import annotations

import argparse
import difflib
import json
import os
import sys
import textwrap
from typing import Any

from safe_modules.cli import UsageError
from safe_modules.cli.log_search import Sighting, search
from safe_modules.engine.fix import Fix
from safe_modules.fixes import CATALOGUE
from safe_modules.fixes.repaired import REPAIRED

_RECORDS = {fix.id: fix for fix in (*CATALOGUE, *REPAIRED)}


def main(arguments: argparse.Namespace) -> int:
    name = arguments.log
    if name.lower() in _RECORDS and not os.path.exists(name):
        record = _describe(_RECORDS[name.lower()])
        print(json.dumps(record, indent=2) if arguments.json else _as_text(record))
        return 0
    sightings = sorted(_read(name), key=lambda sighting: sighting.line)
    rows = [{"id": fix.id, "line": line, "text": text, **_describe(fix)} for fix, line, text in sightings]
    if arguments.json:
        print(json.dumps(rows, indent=2))
    else:
        print("\n\n".join(map(_as_text, rows)) or "No known symptom. Many faults are silent: see safe-modules doctor.")
    return int(bool(rows))


def _read(name: str) -> list[Sighting]:
    if name == "-":
        if sys.stdin is None or sys.stdin.isatty():
            raise UsageError("give a log file or a fix id, or pipe a log in")
        return list(search(sys.stdin.buffer, _RECORDS.values()))
    try:
        with open(os.path.expanduser(name), "rb") as log:
            return list(search(log, _RECORDS.values()))
    except OSError as error:
        nearest = difflib.get_close_matches(name.lower()[:200], _RECORDS, n=1)
        hint = f". Did you mean the fix {nearest[0]}?" if nearest else ""
        raise UsageError(f"cannot read {name}: {error.strerror}{hint}") from None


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


def _as_text(row: dict[str, Any]) -> str:
    encoding = sys.stdout.encoding or "ascii"
    quoted = row.get("text", "").encode(encoding, "backslashreplace").decode(encoding)
    fields = {f"Line {row['line']}": quoted} if quoted else {}
    fields |= {
        "Symptom": row["symptom"],
        "Cause": row["cause"],
        "What to do": row["action"],
        "Affects": row["affected"],
    }
    lines = [f"{label}: {text}" for label, text in fields.items()] + row["links"]
    return "\n".join([row["id"], textwrap.indent("\n".join(lines), "  ")])
