"""What the programs that will read a config make of it: DeepSpeed's parser, and Trainer's and accelerate's."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from safe_modules._deepspeed import schema
from safe_modules._deepspeed.config_checks import BATCH_KEYS
from safe_modules._deepspeed.config_keys import COMMENT_MARKS

# Elsewhere, "auto" is a value of DeepSpeed's own.
_FILLED_IN = ("amp", "bf16", "bfloat16", "fp16", "optimizer", "scheduler", "zero_optimization")
_MEANT_AS_OFF = re.compile(r"(false|None|null)\b[ ,]*(#.*|//.*)?", re.IGNORECASE)
_MEANT_AS_NUMBER = re.compile(r"[-+]?\.?\d[\d._]*([eE][-+]?\d+)?[ ,]*(#.*|//.*)?")
_DEEPEST = 8


def _values(section: Mapping[str, Any], path: schema.Path = ()) -> Iterator[tuple[schema.Path, Any]]:
    for key, value in section.items():
        if key.startswith(COMMENT_MARKS):
            continue
        if isinstance(value, Mapping) and len(path) < _DEEPEST:
            yield from _values(value, (*path, key))
        else:
            yield (*path, key), value


def _left_to_trainer(config: Mapping[str, Any]) -> list[schema.Path]:
    return [path for path, value in _values(config) if value == "auto" and (len(path) == 1 or path[0] in _FILLED_IN)]


def file_problems(content: bytes, config: Mapping[str, Any]) -> Iterator[str]:
    if not (encoding := json.detect_encoding(content)).startswith("utf-8"):
        yield f"The file is in {encoding}, which neither DeepSpeed nor accelerate reads. Save it as UTF-8."
    elif _left_to_trainer(config):
        try:
            json.loads(content.decode("utf-8"))
        except (ValueError, RecursionError) as error:
            yield (
                f'The file has "auto", so it is for Trainer or accelerate, and they read only strict JSON: {error}. '
                "Remove any comments, trailing commas and byte order mark, and quote every name."
            )


def misread_values(config: Mapping[str, Any]) -> Iterator[str]:
    """Hjson takes any bare word for text. A section with a pydantic model converts or refuses it; the others do not."""
    for path, value in _values(config):
        if not isinstance(value, str) or schema.model_at(path[:-1]) or path[0] in (*BATCH_KEYS, "autotuning"):
            continue
        takes_numbers = len(path) == 1 or path[:-1] in (("optimizer", "params"), ("scheduler", "params"))
        if value != "none" and _MEANT_AS_OFF.fullmatch(value):
            yield f"{'.'.join(path)} is the text {value!r}, which counts as true. Write false or null, with no quotes."
        elif takes_numbers and _MEANT_AS_NUMBER.fullmatch(value):
            yield f"{'.'.join(path)} is the text {value!r}, not a number. Write it as JSON does, with no quotes."


def parser_problems(config: Mapping[str, Any], reported: Collection[schema.Path]) -> Iterator[str]:
    """What DeepSpeed's parser refuses, besides `reported` and the batch sizes, for which it needs the job's ranks."""
    from deepspeed.runtime.config import DeepSpeedConfig

    left_out = {*reported, *_left_to_trainer(config), *((key,) for key in (*BATCH_KEYS, "elasticity"))}
    try:
        DeepSpeedConfig(_without(config, left_out) | {"train_batch_size": 1})
    except Exception as error:  # It raises whatever a wrong value happens to cause.
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        yield f"DeepSpeed refuses it{_culprit(config, left_out)}: {reason}"


def _culprit(config: Mapping[str, Any], left_out: set[schema.Path]) -> str:
    """Its errors often name no key, so this looks for one that fails alone."""
    from deepspeed.runtime.config import DeepSpeedConfig

    for key, value in _without(config, left_out).items():
        try:
            DeepSpeedConfig({key: value, "train_batch_size": 1})
        except Exception:
            return f" over {key}"
    return ""


def _without(section: Mapping[str, Any], paths: Collection[schema.Path], path: schema.Path = ()) -> dict[str, Any]:
    return {
        key: _without(value, paths, (*path, key)) if isinstance(value, Mapping) and len(path) < _DEEPEST else value
        for key, value in section.items()
        if (*path, key) not in paths
    }
