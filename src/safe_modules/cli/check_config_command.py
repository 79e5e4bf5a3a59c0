"""`safe-modules check-config`."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safe_modules
from safe_modules.cli import UsageError, config_checks, select, try_fixes
from safe_modules.cli.config_checks import Config
from safe_modules.cli.output import fit, stdout_to_stderr
from safe_modules.fixes import CATALOGUE
from safe_modules.fixes.nvme.buffers import OPTIMIZER, PARAMETERS
from safe_modules.fixes.zero import _config_file
from safe_modules.fixes.zero._config_schema import unknown_keys


def main(arguments: argparse.Namespace) -> int:
    world_size = arguments.world_size
    if world_size is not None and world_size < 1:
        raise UsageError(f"--world-size must be at least 1, not {world_size}")
    with stdout_to_stderr():
        content, config = _read(Path(os.path.expanduser(arguments.file)))
    with stdout_to_stderr(), _deepspeeds_warnings() as warnings:
        problems = [*config_checks.file_problems(content, config.content), *_content_problems(config)]
        problems += config_checks.nvme_problems(config)
        problems += config_checks.batch_problems(config, world_size)
        model_config = _model_config(arguments.model) if arguments.model else None
        if model_config is not None and config.is_on_nvme(PARAMETERS):
            problems += config_checks.buffer_problems(config, _empty_model(model_config), world_size or 1)
        problems += config_checks.head_problems(config, model_config and model_config.get_text_config(), world_size)
        faults = dict(_known_faults(config))
    notes = [*config_checks.batch_notes(config), *warnings]
    if arguments.json:
        print(json.dumps({"problems": problems, "notes": notes, "known_faults": faults}, indent=2))
    else:
        lines = [f"problem: {problem}" for problem in problems] or ["No problems found."]
        lines += [f"note: {note}" for note in notes]
        lines += [f"note: unless patch_all() applies {fix_id}: {symptom}" for fix_id, symptom in faults.items()]
        print(*map(fit, lines), sep="\n")
    return int(bool(problems))


@contextlib.contextmanager
def _deepspeeds_warnings() -> Iterator[dict[str, None]]:
    """Each once. Its parser is asked several times, and would log a deprecation every time."""
    from deepspeed.utils import logger

    def keep(record: Any) -> bool:
        if is_deprecation := "deprecated" in record.getMessage():
            warnings[record.getMessage()] = None
        return not is_deprecation

    warnings: dict[str, None] = {}
    logger.addFilter(keep)
    try:
        yield warnings
    finally:
        logger.removeFilter(keep)


def _content_problems(config: Config) -> list[str]:
    """The parser stops at its first error, so it is asked last, and only where we have no clearer words."""
    unknown = list(unknown_keys(config.content))
    wrong = [*config_checks.wrong_values(config), *config_checks.misread_values(config.content)]
    wrong = wrong or list(config_checks.parser_problems(config.content, [key.path for key in unknown]))
    return [*map(str, unknown), *wrong, *config_checks.unknown_names(config)]


def _read(path: Path) -> tuple[bytes, Config]:
    try:
        config = Config(_config_file.parse(content := _config_file.contents(path)))
        importlib.import_module("deepspeed")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except _config_file.Malformed as error:
        raise UsageError(f"{path}: {error}") from None
    except ImportError as error:
        raise UsageError(f"the valid keys come from DeepSpeed, which must be installed: {error}") from None
    return content, config


def _model_config(name: str) -> Any:
    try:
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The hub's client, the JSON parser and transformers each have their own.
        raise UsageError(f"cannot read the config of the model {name}: {error}") from None


def _empty_model(config: Any) -> Any:
    import torch
    import transformers

    named: list[Any] = [getattr(transformers, name, None) for name in config.architectures or ()]
    builders = [kind._from_config for kind in named if hasattr(kind, "_from_config")]
    for build in (*builders, transformers.AutoModelForCausalLM.from_config, transformers.AutoModel.from_config):
        try:
            with torch.device("meta"):
                return build(config)
        except ValueError as error:
            failure = error
    raise UsageError(f"cannot lay out the model: {failure}")


def _known_faults(config: Config) -> Iterator[tuple[str, str]]:
    """The fixes that the installed release needs, of those that a job with this config can reach."""
    stage = config.number("zero_optimization.stage")
    offloads = config.get(f"{OPTIMIZER}.device", "none") != "none"
    parameters, optimizer = config.is_on_nvme(PARAMETERS), config.is_on_nvme(OPTIMIZER)
    reaches = {
        "zero-branches": stage in (1, 2),
        "zero-stale-gradient": stage == 3 or (stage > 0 and offloads),
        "zero-offload-accumulation": stage in (1, 2)
        and offloads
        and config.number("gradient_accumulation_steps", 3) > 2,
        "zero-gather-handles": stage == 3,
        "nvme-optimizer-resume": optimizer,
        "nvme-save-twice": optimizer,
        "nvme-parameter-resume": parameters and not optimizer,
        "nvme-skipped-layer": parameters,
        "nvme-stand-in": parameters,
    }
    try_fixes(select("deepspeed", ""))
    states = {entry.id: entry.state for entry in safe_modules.status()}
    for fix in CATALOGUE:
        if reaches.get(fix.fault) and states[fix.id] != "not needed":
            yield fix.id, fix.symptom
