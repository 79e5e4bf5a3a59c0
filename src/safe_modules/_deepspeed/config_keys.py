"""Finds the keys of a config that DeepSpeed would ignore or refuse."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from safe_modules._deepspeed import schema

_RENAMED: dict[schema.Path, str] = {("aio", "thread_count"): "intra_op_parallelism"}
COMMENT_MARKS = ("_", "#", "//", "$")
_DEEPEST = 8


class UnknownKey(NamedTuple):
    path: schema.Path
    nearest: str | None

    def __str__(self) -> str:
        hint = f" Did you mean {self.nearest}?" if self.nearest else ""
        return f"{'.'.join(self.path)} is not a key of this DeepSpeed.{hint}"


def unknown_keys(config: Mapping[str, Any], path: schema.Path = (), parent: Any = None) -> Iterator[UnknownKey]:
    section = schema.section(path, parent or {})
    for key, value in ((str(key), value) for key, value in config.items()):
        if key not in section.keys and (schema.model_at(path) or not key.startswith(COMMENT_MARKS)):
            close = difflib.get_close_matches(key.lower(), section.keys, 1, 0.5 if section.is_complete else 0.85)
            if section.is_complete or close:
                yield UnknownKey(
                    (*path, key), _RENAMED.get((*path, key)) or _misplaced(key, path) or next(iter(close), None)
                )
                continue
        is_free = key.startswith(COMMENT_MARKS) or (*path, key) == ("autotuning", "arg_mappings")
        if isinstance(value, Mapping) and len(path) < _DEEPEST and not is_free:
            yield from unknown_keys(value, (*path, key), config)


def _misplaced(key: str, path: schema.Path) -> str | None:
    """The full name of a key that is right, but in another section."""
    homes = [(), ("zero_optimization",), ("zero_optimization", "offload_param")]
    home = next((home for home in homes if home != path and key in schema.section(home, {}).keys), None)
    return None if home is None else ".".join((*home, key)) + (" at the top level" if not home else "")
