"""`safe-modules verify`."""

from __future__ import annotations

import argparse
import json
import os
from pathlib import Path

import xxhash  # noqa: F401  So that its absence is named before any file is read.

from safe_modules.cli import UsageError
from safe_modules.cli.output import print_block, printable
from safe_modules.fixes.saves import _survey


def main(arguments: argparse.Namespace) -> int:
    root = Path(os.path.expanduser(arguments.path)).absolute()
    try:
        verdicts = [_survey.judge(folder) for folder in _survey.find_checkpoints(root)]
        by_path = {verdict.path: verdict for verdict in verdicts}
        picked = {
            _survey.restart_choice(parent, by_path) for parent in {path.parent for path in by_path.keys() - {root}}
        }
    except OSError as error:
        raise UsageError(f"cannot read {printable(str(error.filename))}: {error.strerror}") from None
    if not verdicts:
        raise UsageError(f"found no checkpoint in {printable(str(root))}")
    if verdicts[0].path == root and not any(picked):
        picked = {next((verdict.path for verdict in verdicts[:2] if verdict.state == "whole"), None)}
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
        for verdict in verdicts:
            name = verdict.path.relative_to(root) if verdict.path != root else root.name
            parts = {"checksums": verdict.has_checksums, "optimizer state": verdict.has_optimizer}
            facts = [verdict.state, *(part if has else f"no {part}" for part, has in parts.items())]
            choice = "; a restart picks this" if verdict.path in picked else ""
            print_block(
                f"{printable(str(name))}: {', '.join(facts)}{choice}", map(printable, map(str, verdict.findings))
            )
    return int(any(verdict.state != "whole" for verdict in verdicts))
