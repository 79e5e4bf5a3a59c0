"""`safe-modules doctor`."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from rich.console import Console
from rich.progress import track

from safe_modules.cli import allowed, select
from safe_modules.cli.output import print_block
from safe_modules.engine.fix import Fix
from safe_modules.fixes import CATALOGUE
from safe_modules.repro._process import Report, run_repro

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
    console = Console(stderr=True)
    progress = track(fixes, "Reproducing faults", console=console, transient=True, disable=not console.is_terminal)
    diagnoses = [_diagnose(fix, off.get(fix.id), is_asked_for=bool(arguments.ids)) for fix in progress]
    if arguments.json:
        print(json.dumps([diagnosis._asdict() for diagnosis in diagnoses], indent=2))
    else:
        for each in diagnoses:
            sides = {"Unpatched": each.stock, "Patched": each.patched}
            print_block(f"{each.id}: {each.result}", (f"{side}: {figure}" for side, figure in sides.items() if figure))
    return int(any(diagnosis.result == FIX_FAILS for diagnosis in diagnoses))


def _diagnose(fix: Fix, turned_off_by: str | None, is_asked_for: bool) -> Diagnosis:
    if turned_off_by:
        return Diagnosis(fix.id, f"skipped: turned off by {turned_off_by}")
    for library in ("torch", fix.library):
        if importlib.util.find_spec(library) is None:
            return Diagnosis(fix.id, f"skipped: {library} is not installed")
    if fix.fault.startswith("nvme-") and not is_asked_for:
        return Diagnosis(fix.id, "skipped: DeepSpeed may compile for minutes first; name the fix, or deepspeed")
    with ThreadPoolExecutor(2) as pool:  # Most of each side's time goes on imports, on one core.
        stock, patched = pool.map(lambda side: run_repro(fix.id, patched=side), (False, True))
    return Diagnosis(fix.id, conclude(stock, patched), stock.figure, patched.figure)


def conclude(stock: Report, patched: Report) -> str:
    if stock.verdict == "error" and patched.verdict != "fault":
        return f"skipped: the repro does not run here ({stock.figure})"
    if patched.verdict != "right":
        return FIX_FAILS
    return "fault present, fixed" if stock.verdict == "fault" else "not affected"
