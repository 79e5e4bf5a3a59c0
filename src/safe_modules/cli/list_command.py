"""`safe-modules list`."""

from __future__ import annotations

import argparse
import collections
import contextlib
import importlib
import json
import textwrap
import typing
from collections.abc import Collection

import safe_modules
from safe_modules.cli import UsageError, allowed, try_fixes
from safe_modules.cli.output import fit, print_block, stdout_to_stderr, width
from safe_modules.engine.fix import Fix
from safe_modules.engine.status import State, release_label
from safe_modules.fixes import CATALOGUE, TESTED_RELEASES

_SHORTEST_SYMPTOM = 16


def main(arguments: argparse.Namespace) -> int:
    libraries = _chosen(arguments.library, TESTED_RELEASES, "library")
    states = _chosen(arguments.state, typing.get_args(State), "state")
    on = {fix.id for fix in CATALOGUE if fix.library in libraries} & allowed()
    with stdout_to_stderr():
        try_fixes(on)
        import_errors = {fix.id: _import_targets(fix) for fix in CATALOGUE if fix.id in on}
    rows = [
        {
            "id": fix.id,
            "state": entry.state,
            "detail": entry.detail or import_errors.get(fix.id, ""),
            "release": release_label(fix.library, TESTED_RELEASES[fix.library]),
            "symptom": fix.symptom,
        }
        for fix, entry in zip(CATALOGUE, safe_modules.status(), strict=True)
        if fix.library in libraries and entry.state in states
    ]
    if arguments.json:
        print(json.dumps(rows, indent=2))
    elif rows:
        _print(rows)
    else:
        print("No fix matches.")
    return int(any(row["state"] in ("incompatible", "displaced") for row in rows))


def _chosen(given: list[str], known: Collection[str], what: str) -> Collection[str]:
    names = [name.strip().lower().replace("-", " ").replace("_", " ") for text in given for name in text.split(",")]
    for name in names:
        if name not in known:
            raise UsageError(f"unknown {what} {name!r}; choose from {', '.join(known)}")
    return names or known


def _print(rows: list[dict[str, str]]) -> None:
    id_width, state_width = (max(len(row[column]) for row in rows) for column in ("id", "state"))
    room = width() - id_width - state_width - 4
    for row in rows:
        symptom = textwrap.shorten(row["symptom"], room, placeholder="...") if room >= _SHORTEST_SYMPTOM else ""
        print(f"{row['id']:{id_width if room >= -2 else 0}}  {row['state']:{state_width}}  {symptom}".rstrip())
    releases = {row["id"].partition(".")[0]: row["release"] for row in rows}
    counts = collections.Counter(row["state"] for row in rows)
    print()
    print(fit(", ".join(f"{library} {release}" for library, release in releases.items())))
    print(fit(", ".join(f"{count} {state}" for state, count in counts.items()) + ". For more: safe-modules explain ID"))
    for row in rows:
        if row["state"] in ("incompatible", "displaced"):
            print_block(row["id"], [row["detail"]])
    for detail in dict.fromkeys(row["detail"] for row in rows if row["state"] == "pending" and row["detail"]):
        print(fit(detail))


def _import_targets(fix: Fix) -> str:
    """A fix stays pending until its targets are imported. Returns why its library cannot be, if so."""
    try:
        importlib.import_module(fix.library)
    except Exception as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == fix.library
        return f"{fix.library} is not installed" if absent else f"{fix.library} fails to import: {error!r}"
    for module in filter(None, [*(hook.module for hook in fix.hooks), fix.probed_module]):
        with contextlib.suppress(Exception):  # The engine has already judged a module that is missing.
            importlib.import_module(module)
    return ""
