"""`safe-modules list`."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import json
import os

import safe_modules
from safe_modules.cli import select
from safe_modules.cli.output import print_table, stdout_to_stderr
from safe_modules.engine.fix import Fix
from safe_modules.engine.status import release_label
from safe_modules.fixes import CATALOGUE, TESTED_RELEASES


def main(arguments: argparse.Namespace) -> int:
    disabled = select(os.environ.get("SAFE_MODULES_DISABLE", ""), "SAFE_MODULES_DISABLE")
    with stdout_to_stderr():
        safe_modules.patch_all()
        import_errors = {fix.id: _import_targets(fix) for fix in CATALOGUE if fix.id not in disabled}
    rows = [
        {
            "id": fix.id,
            "state": entry.state,
            "detail": entry.detail or import_errors.get(fix.id, ""),
            "release": release_label(fix.library, TESTED_RELEASES[fix.library]),
            "symptom": fix.symptom,
        }
        for fix, entry in zip(CATALOGUE, safe_modules.status(), strict=True)
    ]
    if arguments.json:
        print(json.dumps(rows, indent=2))
    else:
        cells = [(r["id"], r["state"], r["release"], f"{r['symptom']}\n{r['detail']}".strip()) for r in rows]
        print_table(["Fix", "State", "Release", "Symptom"], cells)
    return int(any(row["state"] in ("incompatible", "displaced") for row in rows))


def _import_targets(fix: Fix) -> str:
    """A fix stays pending until its targets are imported. Returns why its library cannot be, if so."""
    try:
        importlib.import_module(fix.library)
    except Exception as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == fix.library
        return f"{fix.library} is not installed" if absent else f"{fix.library} fails to import: {error!r}"
    for hook in fix.hooks:
        with contextlib.suppress(Exception):  # The engine has already judged a module that is missing.
            importlib.import_module(hook.module)
    return ""
