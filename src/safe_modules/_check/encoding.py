"""A trace is lines of JSON, so that reading one from another machine runs no code.

The first line gives the format. Each later one is a record, in which `is` names the class or the container. A field
that a later release adds to a record needs a default. Any other change needs a new format, and a way to read this one.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable
from typing import Any

from safe_modules._check import records

FORMAT = 1
HEADER = json.dumps({"safe_modules_trace": FORMAT}).encode() + b"\n"

_CONTAINERS: dict[str, Callable[[Any], object]] = {
    **{kind.__name__: kind for kind in (tuple, set, frozenset, dict)},
    "range": lambda ends: range(*ends),
}
_RECORDS = {
    name: kind
    for name, kind in vars(records).items()
    if isinstance(kind, type) and (dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"))
}


def encode(record: object) -> bytes:
    return json.dumps(_plain(record), separators=(",", ":")).encode() + b"\n"


def decode(line: bytes) -> Any:
    """Raises `ValueError` for what no release has written."""
    try:
        return json.loads(line, object_hook=_build)
    except (KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"it has a record of no known form ({error})") from None


def check_header(line: bytes) -> None:
    found = json.loads(line)
    if not isinstance(found, dict) or not isinstance(number := found.get("safe_modules_trace"), int):
        raise ValueError("it is no trace")
    if number != FORMAT:
        raise ValueError(f"it has format {number}, which needs a later release of safe_modules")


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if (name := type(value).__name__) in _RECORDS:
        fields = vars(value) if dataclasses.is_dataclass(value) else value._asdict()
        return {"is": name} | {key: _plain(each) for key, each in fields.items()}
    if isinstance(value, range):
        return {"is": "range", "of": [value.start, value.stop, value.step]}
    if isinstance(value, dict):
        return {"is": "dict", "of": [[_plain(key), _plain(each)] for key, each in value.items()]}
    items = list(map(_plain, value))
    return items if isinstance(value, list) else {"is": name if name in _CONTAINERS else "tuple", "of": items}


def _build(fields: dict[str, Any]) -> object:
    name = fields.pop("is")
    return _CONTAINERS[name](fields["of"]) if name in _CONTAINERS else _RECORDS[name](**fields)
