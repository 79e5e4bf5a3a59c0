"""What the programs that will read a config make of it: DeepSpeed's parser, and Trainer's and accelerate's."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from safe_modules._deepspeed import schema
from safe_modules._deepspeed.config_checks import BATCH_KEYS, Config
from safe_modules._deepspeed.config_keys import COMMENT_MARKS

# Elsewhere, "auto" is a value of DeepSpeed's own.
_FILLED_IN = ("amp", "bf16", "bfloat16", "fp16", "optimizer", "scheduler", "zero_optimization")
_FILLED_AT_THE_TOP = (*BATCH_KEYS, "gradient_clipping", "steps_per_print")
_STAGE, _BF16 = ("zero_optimization", "stage"), ("bf16", "enabled")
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
        if not isinstance(value, str) or schema.model_at(path[:-1]) or path[0] in (*BATCH_KEYS, "amp", "autotuning"):
            continue
        takes_numbers = len(path) == 1 or path[:-1] in (("optimizer", "params"), ("scheduler", "params"))
        if value != "none" and _MEANT_AS_OFF.fullmatch(value):
            yield f"{'.'.join(path)} is the text {value!r}, which counts as true. Write false or null, with no quotes."
        elif takes_numbers and value != "auto" == value.lower():
            yield f"{'.'.join(path)} is {value!r}, but only 'auto' in small letters is filled in."
        elif takes_numbers and _MEANT_AS_NUMBER.fullmatch(value):
            yield f"{'.'.join(path)} is the text {value!r}, not a number. Write it as JSON does, with no quotes."


def parser_problems(config: Mapping[str, Any], reported: Collection[schema.Path]) -> Iterator[str]:
    """What DeepSpeed's parser refuses, besides `reported` and the batch sizes, for which it needs the job's ranks."""
    to_fill = [path for path in _left_to_trainer(config) if len(path) > 1 or path[0] in _FILLED_AT_THE_TOP]
    is_elastic = Config(config).get("elasticity.enabled")  # Then the parser chooses the batch sizes, and takes none.
    batch = {} if is_elastic else {"train_batch_size": 1}
    changes: dict[schema.Path, Any] = dict.fromkeys([*reported, *to_fill, *((key,) for key in BATCH_KEYS if batch)])
    changes |= {path: False for path in to_fill if path[-1] == "enabled"}
    # It is enough that some choice of Trainer's is accepted.
    choices = [{_STAGE: stage, _BF16: bf16} for stage in (2, 3) for bf16 in (False, True)]
    filled = [_changed(config, changes | {p: v for p, v in each.items() if p in to_fill}) for each in choices]
    if all(reasons := [_refusal(each | batch) for each in filled]):
        # Its errors often name no key, so look for one that fails alone.
        culprits = (f" over {key}" for key, value in filled[0].items() if batch and _refusal({key: value} | batch))
        yield f"DeepSpeed refuses it{next(culprits, '')}: {reasons[0]}"


def _refusal(config: dict[str, Any]) -> str | None:
    from deepspeed.runtime.config import DeepSpeedConfig

    try:
        DeepSpeedConfig(config)
    except Exception as error:  # It raises whatever a wrong value happens to cause.
        if (kind := type(error).__name__) != "ElasticityIncompatibleWorldSize":  # There is one process here.
            return " ".join(f"{kind}: {error}".split())
    return None


def _changed(section: Mapping[str, Any], changes: Mapping[schema.Path, Any], path: schema.Path = ()) -> dict[str, Any]:
    """A copy, without the keys that are changed to `None`."""
    copy = {}
    for key, value in section.items():
        if (*path, key) not in changes:
            is_section = isinstance(value, Mapping) and len(path) < _DEEPEST
            copy[key] = _changed(value, changes, (*path, key)) if is_section else value
        elif changes[(*path, key)] is not None:
            copy[key] = changes[(*path, key)]
    return copy
