"""Reads a DeepSpeed config as DeepSpeed does: as Hjson, which is JSON with comments and fewer quotes."""

from __future__ import annotations

import io
import json
import re
from pathlib import Path
from typing import Any

SIZE_LIMIT = 1 << 20


class Malformed(ValueError):
    pass


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    section: dict[str, Any] = {}
    for key, value in pairs:
        if key in section:
            raise Malformed(f"the key {key!r} appears twice in one section")
        section[key] = value
    return section


def read(path: Path) -> dict[str, Any]:
    return parse(contents(path))


def contents(path: Path) -> bytes:
    with path.open("rb") as file:
        content = file.read(SIZE_LIMIT + 1)
    if len(content) > SIZE_LIMIT:
        raise Malformed(f"it is over {SIZE_LIMIT >> 20} MiB, which no config is")
    return content


def parse(content: bytes) -> dict[str, Any]:
    import hjson  # DeepSpeed's own parser, which it installs.

    try:
        text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
        _refuse_accelerates_own(text)
        config = hjson.loads(text, object_pairs_hook=_without_duplicates)
    except UnicodeError as error:
        raise Malformed(f"{error}. Save it as UTF-8") from None
    except hjson.HjsonDecodeError as error:
        raise Malformed(f"line {error.lineno}, column {error.colno}: {error.msg}") from None
    except Malformed:
        raise
    except (RecursionError, OverflowError, IndexError, ValueError) as error:  # The last is for too long a number.
        raise Malformed(f"line {text.count(chr(10)) + 1}, column 1: it cannot be parsed to its end ({error})") from None
    if not isinstance(config, dict) or not config:
        raise Malformed("line 1, column 1: expected an object with at least one key")
    return config


def _refuse_accelerates_own(text: str) -> None:
    """Its YAML often passes for Hjson."""
    has_comments = "/*" in text and text.lstrip().startswith(("{", "/"))
    if not has_comments and re.search(
        r"""(^|[{,])[ "']{0,9}(compute_environment|distributed_type|deepspeed_config)["']?:""", text, re.M
    ):
        named = re.search(r"""deepspeed_config_file["']?: *["']?([^"'\r\n#,]{1,300})""", text)
        advice = (
            f"Give the file that its deepspeed_config_file names: {named[1].strip()}"
            if named
            else "Give the JSON file that you pass to Trainer as deepspeed=, or name under deepspeed_config_file"
        )
        raise Malformed(f"this is accelerate's launch config, not a DeepSpeed config. {advice}")
