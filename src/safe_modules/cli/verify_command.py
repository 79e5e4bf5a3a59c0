"""`safe-modules verify`."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from safe_modules._saves import survey
from safe_modules.cli import UsageError
from safe_modules.cli.output import print_table


def main(arguments: argparse.Namespace) -> int:
    root = Path(arguments.path).expanduser().absolute()
    try:
        verdicts = [survey.judge(folder) for folder in survey.find_checkpoints(root)]
        picked = {survey.restart_choice(parent) for parent in {v.path.parent for v in verdicts if v.path != root}}
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None
    if not verdicts:
        raise UsageError(f"found no checkpoint in {root}")
    if verdicts[0].path == root and not any(picked):
        picked = {next((verdict.path for verdict in verdicts[:2] if verdict.state != "torn"), None)}
    rows = [
        {
            "path": str(verdict.path),
            "state": verdict.state,
            "checksums": verdict.has_checksums,
            "optimizer": verdict.has_optimizer,
            "restart_picks": verdict.path in picked,
            "damaged": [f.file for f in verdict.findings if f.is_damage and verdict.state == "damaged"],
            "notes": list(map(str, verdict.findings)),
        }
        for verdict in verdicts
    ]
    if arguments.json:
        print(json.dumps(rows, indent=2))
    else:
        cells = [
            (
                str(verdict.path.relative_to(root)) if verdict.path != root else root.name,
                verdict.state,
                *("yes" if has else "no" for has in (verdict.has_checksums, verdict.has_optimizer)),
                "picks this" if verdict.path in picked else "",
                "\n".join(map(str, verdict.findings)),
            )
            for verdict in verdicts
        ]
        print_table(["Checkpoint", "State", "Checksums", "Optimizer state", "A restart", "Notes"], cells)
    return int(any(verdict.state != "whole" for verdict in verdicts))
