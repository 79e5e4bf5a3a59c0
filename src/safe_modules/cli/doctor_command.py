"""`safe-modules doctor`."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
from typing import NamedTuple

from rich.console import Console
from rich.progress import track

from safe_modules.cli import allowed, select
from safe_modules.cli.output import print_block
from safe_modules.engine.fix import Fix
from safe_modules.fixes import CATALOGUE
from safe_modules.repro import Report, run_apart

FIX_FAILS = "FIX FAILS"
_DISABLE = "SAFE_MODULES_DISABLE"


class Diagnosis(NamedTuple):
    id: str
    result: str
    stock: str = ""
    patched: str = ""


def main(arguments: argparse.Namespace) -> int:
    selected = select(arguments.ids or "all", "the arguments")
    off = dict.fromkeys(selected - allowed(), "SAFE_MODULES_ONLY")
    off |= dict.fromkeys(select(os.environ.get(_DISABLE, ""), _DISABLE), _DISABLE)
    fixes = [fix for fix in CATALOGUE if fix.id in selected]
    reasons = {fix.id: _reason_to_skip(fix, off.get(fix.id), is_asked_for=bool(arguments.ids)) for fix in fixes}
    jobs = [(fix_id, patched) for fix_id, reason in reasons.items() if not reason for patched in (False, True)]
    console = Console(stderr=True)
    progress = track(
        run_apart(jobs) if jobs else (),
        "Reproducing faults",
        total=len(jobs),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    reports = dict(zip(jobs, progress, strict=True))
    diagnoses = [
        Diagnosis(each, f"skipped: {reason}") if reason else _diagnose(each, reports[each, False], reports[each, True])
        for each, reason in reasons.items()
    ]
    if arguments.json:
        print(json.dumps([diagnosis._asdict() for diagnosis in diagnoses], indent=2))
    else:
        for each in diagnoses:
            sides = {"Unpatched": each.stock, "Patched": each.patched}
            print_block(f"{each.id}: {each.result}", (f"{side}: {figure}" for side, figure in sides.items() if figure))
    return int(any(diagnosis.result == FIX_FAILS for diagnosis in diagnoses))


def _reason_to_skip(fix: Fix, turned_off_by: str | None, is_asked_for: bool) -> str | None:
    if turned_off_by:
        return f"turned off by {turned_off_by}"
    for library in ("torch", fix.library):
        if importlib.util.find_spec(library) is None:
            return f"{library} is not installed"
    if fix.fault.startswith("nvme-") and not is_asked_for:
        return "DeepSpeed may compile for minutes first; name the fix, or deepspeed"
    return None


def _diagnose(fix_id: str, stock: Report, patched: Report) -> Diagnosis:
    figures = () if stock.verdict == "unsound" else (stock.figure, patched.figure)
    return Diagnosis(fix_id, conclude(stock, patched), *figures)


def conclude(stock: Report, patched: Report) -> str:
    if stock.verdict == "unsound":
        return f"skipped: the fix cannot be judged here, since {stock.figure}"
    if stock.verdict == "error" and patched.verdict != "fault":
        return f"skipped: the repro does not run here ({stock.figure})"
    if patched.verdict != "right":
        return FIX_FAILS
    return "fault present, fixed" if stock.verdict == "fault" else "not affected"
