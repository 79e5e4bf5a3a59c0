"""Reads the files that a job's ranks kept, and sums them up by attempt."""

from __future__ import annotations

import collections
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safe_modules._runtime.report import FORMAT

SIZE_LIMIT = 1 << 20
Record = dict[str, Any]

_NUMBER_OR_NONE, _TEXT_OR_NONE = (int, type(None)), (str, type(None))
_FIELDS: dict[str, Any] = {
    **{"rank": _NUMBER_OR_NONE, "world_size": int, "helper": bool, "works": bool, "started": str, "ended": bool},
    **{"versions": dict, "states": dict, "details": dict, "fired": list},
}
_FIRED_FIELDS: dict[str, Any] = {
    "id": _TEXT_OR_NONE,
    "kind": str,
    "count": int,
    "first": str,
    "where": str,
    "message": str,
}
_MOST_RANKS = 1 << 20


def read(folder: Path) -> tuple[list[Record], dict[str, str]]:
    """The records, and for each file that is none, why."""
    records, unreadable = [], {}
    for path in sorted(folder.iterdir()):
        name = path.name.lower()
        if name.startswith(("rank", "process")) and name.endswith(".json") and path.is_file():
            try:
                records.append(_record(path))
            except (OSError, ValueError, RecursionError) as error:
                unreadable[path.name] = str(error)
    return records, unreadable


def _record(path: Path) -> Record:
    if path.stat().st_size > SIZE_LIMIT:
        raise ValueError(f"it is over {SIZE_LIMIT >> 20} MiB, which no report is")
    record = json.loads(path.read_bytes())
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise ValueError("it is not a report")
    if record["format"] > FORMAT:
        raise ValueError(f"it has format {record['format']}, which needs a newer safe_modules")
    is_whole = (
        _has(record, _FIELDS)
        and record["world_size"] <= _MOST_RANKS
        and all(_has(entry, _FIRED_FIELDS) for entry in record["fired"])
        and all(
            isinstance(v, _TEXT_OR_NONE) for part in ("versions", "states", "details") for v in record[part].values()
        )
    )
    if not is_whole:
        raise ValueError("it is not a whole report")
    return record


def _has(value: Any, fields: dict[str, Any]) -> bool:
    return isinstance(value, dict) and all(name in value and isinstance(value[name], k) for name, k in fields.items())


def attempts(records: list[Record]) -> Iterator[list[Record]]:
    """In order of time. One ends where a rank starts again, or the number of ranks changes."""
    has_ranks = any(record["rank"] is not None for record in records)
    has_workers = any(record["works"] for record in records)
    attempt: list[Record] = []
    seen: set[int | None] = set()
    world_size = None
    for record in sorted(records, key=lambda record: record["started"]):
        # Such as the script that spawned the ranks, or one that finds a free port and has a rank from Slurm.
        is_an_errand = has_workers and record["ended"] and not record["works"]
        if (has_ranks and record["rank"] is None) or (is_an_errand and not record["fired"]):
            record = record | {"helper": True}
        if not record["helper"]:
            if seen and (record["rank"] in seen or record["world_size"] != world_size):
                yield attempt
                attempt, seen = [], set()
            seen.add(record["rank"])
            world_size = record["world_size"]
        attempt.append(record)
    yield attempt


def summary(attempt: list[Record], changing_results: set[str]) -> dict[str, Any]:
    ranks = [record for record in attempt if not record["helper"]] or attempt
    fired = _fired(attempt)
    common = collections.Counter(tuple(record["versions"].items()) for record in ranks).most_common(1)[0][0]
    return {
        "started": ranks[0]["started"],
        "ranks": _numbers(ranks),
        "missing_ranks": sorted(set(range(ranks[0]["world_size"])).difference(_numbers(ranks))),
        "unfinished_ranks": _numbers(record for record in ranks if not record["ended"]),
        "versions": dict(common),
        "states": dict(collections.Counter(ranks[0]["states"].values())),
        "fired": fired,
        "changed_results": [
            each["id"] for each in fired if each["kind"] == "repairs" and each["id"] in changing_results
        ],
        "problems": _problems(ranks),
        "differences": _differences(ranks),
    }


def _numbers(records: Iterable[Record]) -> list[int]:
    return sorted({record["rank"] or 0 for record in records})


def _fired(records: list[Record]) -> list[dict[str, Any]]:
    by_kind = collections.defaultdict(list)
    for record in records:
        for entry in record["fired"]:
            by_kind[entry["id"], entry["kind"]].append((entry, record))
    rows = []
    for found in by_kind.values():
        first = min((entry for entry, _ in found), key=lambda entry: (not entry["message"], entry["first"]))
        rows.append(
            {name: first[name] for name in (*_FIRED_FIELDS, "finding") if name in first}
            | {
                "first": min(entry["first"] for entry, _ in found),
                "count": sum(entry["count"] for entry, _ in found),
                "count_is_exact": all(record["ended"] for _, record in found),
                "ranks": _numbers(record for _, record in found),
            }
        )
    return sorted(rows, key=lambda row: row["first"])


def _problems(ranks: list[Record]) -> list[dict[str, Any]]:
    found = collections.defaultdict(list)
    for record in ranks:
        for fix_id, detail in record["details"].items():
            found[fix_id, record["states"].get(fix_id), detail].append(record)
    return [
        {"id": fix_id, "state": state, "detail": detail, "ranks": _numbers(records)}
        for (fix_id, state, detail), records in found.items()
    ]


def _differences(ranks: list[Record]) -> list[dict[str, Any]]:
    """Whether a fix is pending, or known to be needless, depends only on what a rank had imported."""
    alike = dict.fromkeys(("pending", "active", "not needed"), "on")
    rows = []
    for part in ("versions", "states"):
        for name in dict.fromkeys(name for record in ranks for name in record[part]):
            by_value = collections.defaultdict(list)
            for record in sorted(ranks, key=lambda record: record["rank"] or 0):
                value = record[part].get(name) or "absent"
                by_value[alike.get(value, value)].append(record)
            if len(by_value) > 1:
                rows.append({"name": name, "ranks": {value: _numbers(found) for value, found in by_value.items()}})
    return rows
