"""The config keys that the installed DeepSpeed knows, and those of a config that it would ignore or refuse.

Some sections have a pydantic model. For the others, DeepSpeed's parser is handed a dict that notes what is looked up.
"""

from __future__ import annotations

import difflib
import functools
import importlib
import inspect
import typing
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from safe_modules._runtime import signals

KeyPath = tuple[str, ...]

_MODELS = {
    ("zero_optimization",): "runtime.zero.config:DeepSpeedZeroConfig",
    ("fp16",): "runtime.precision_config:DeepSpeedFP16Config",
    ("bf16",): "runtime.precision_config:DeepSpeedBF16Config",
    ("bfloat16",): "runtime.precision_config:DeepSpeedBF16Config",
    ("tensor_parallel",): "runtime.tensor_parallel.config:TPTrainingConfig",
    ("hybrid_engine",): "runtime.config:HybridEngineConfig",
    ("quantization",): "runtime.quantization.config:DeepSpeedQuantizationConfig",
    ("weight_quantization",): "inference.config:WeightQuantConfig",
    ("compile",): "compile.config:CompileConfig",
    ("comms_logger",): "comm.config:CommsLoggerConfig",
    ("timers", "throughput"): "utils.config:DeepSpeedThroughputTimerConfig",
    ("tensorboard",): "monitor.config:TensorBoardConfig",
    ("wandb",): "monitor.config:WandbConfig",
    ("csv_monitor",): "monitor.config:CSVConfig",
    ("comet",): "monitor.config:CometConfig",
}
# These are read in many places, or hold names that the user chooses. Their modules list the fixed names.
_CONSTANTS = {
    "autotuning": "autotuning.constants",
    "compression_training": "compression.constants",
    "curriculum_learning": "runtime.data_pipeline.constants",
    "data_efficiency": "runtime.data_pipeline.constants",
    "elasticity": "elasticity.constants",
    "sparse_attention": "runtime.constants",
}
_PASSED_ON = ("amp", "datastates_ckpt", "msamp")
# Read outside the parser, each by the module beside it. accelerate reads "msamp".
_READ_ELSEWHERE = {
    "data_parallel_size": "runtime.config",
    "sequence_parallel_size": "runtime.config",
    "msamp": "runtime.config",
    "deterministic_mode": "runtime.determinism",
    "elasticity": "elasticity.constants",
}
_OPTIMIZERS = ("ops.adam:FusedAdam", "ops.adam:DeepSpeedCPUAdam", "ops.lamb:FusedLamb", "ops.lion:FusedLion")


class Section(NamedTuple):
    keys: frozenset[str] = frozenset()
    is_complete: bool = False
    """Whether any other key is unknown to DeepSpeed. If not, only a likely misspelling is."""


def _find(name: str) -> Any:
    module, _, attribute = name.partition(":")
    try:
        found = importlib.import_module(f"deepspeed.{module}")
    except ImportError:
        return None
    return getattr(found, attribute, None) if attribute else found


def model_at(path: KeyPath) -> Any:
    if path in _MODELS:
        return _find(_MODELS[path])
    parent = model_at(path[:-1]) if path else None
    for name, field in parent.model_fields.items() if parent else ():
        if path[-1] in (name, field.alias):
            is_optional = type(None) in typing.get_args(field.annotation)
            kinds = typing.get_args(field.annotation) if is_optional else (field.annotation,)
            return next((kind for kind in kinds if hasattr(kind, "model_fields")), None)
    return None


def section(path: KeyPath, parent: Mapping[str, Any]) -> Section:
    """`parent` is the user's section that holds this one."""
    if model := model_at(path):
        names = (key for name, field in model.model_fields.items() for key in (name, field.alias) if key)
        return Section(frozenset(names), is_complete=True)
    if not path:
        elsewhere = {key for key, module in _READ_ELSEWHERE.items() if _find(module)}
        return _looked_up(path)._replace(keys=_looked_up(path).keys | elsewhere)
    if path[0] in _CONSTANTS:
        constants = vars(_find(_CONSTANTS[path[0]]) or SimpleNamespace()).items()
        return Section(frozenset(value for name, value in constants if name.isupper() and isinstance(value, str)))
    if path in (("optimizer", "params"), ("scheduler", "params")):
        return _arguments(path[0], str(parent.get("type")))
    if path == ("pipeline",):
        return Section(frozenset({*_find("runtime.config:get_pipeline_config")({}), "use_reentrant"}))
    return Section() if path[0] in _PASSED_ON or path[:1] in _MODELS else _looked_up(path)


def _arguments(kind: str, name: str) -> Section:
    import torch

    if kind == "scheduler":
        classes = [_find(f"runtime.lr_schedules:{name}") or getattr(torch.optim.lr_scheduler, name, None)]
        is_complete, more = classes[0] is not None, []
    else:
        classes = [*map(_find, _OPTIMIZERS), torch.optim.AdamW, getattr(torch.optim, name, None)]
        is_complete, more = name.lower() in ("adam", "adamw"), ["torch_adam", "adam_w_mode"]
    names = (name for cls in classes if inspect.isclass(cls) for name in inspect.signature(cls).parameters)
    return Section(frozenset({*names, *more}), is_complete)


class _Watched(dict):
    def __init__(self, content: Mapping[str, Any], asked: set[str]) -> None:
        super().__init__(content)
        self._asked = asked

    def __contains__(self, key: Any) -> bool:
        self._asked.add(key)
        return super().__contains__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        self._asked.add(key)
        return super().get(key, default)

    def keys(self) -> Any:
        return self  # The parser's habit is `key in section.keys()`.


def _probes(path: KeyPath, asked: set[str]) -> Iterator[Any]:
    """Some keys are looked up only in a section that is enabled, or has a type."""
    for content in ({}, {"enabled": True, "type": "adam"}):
        probe: Any = _Watched(content, asked)
        for key in reversed(path):
            probe = {**content, key: probe}
        yield probe


@functools.cache
def _looked_up(path: KeyPath) -> Section:
    asked: set[str] = set()
    parsed = 0
    for probe in _probes(path, asked):
        with signals.ignoring(Exception):  # A key is required, so the rest went unread.
            _find("runtime.config:DeepSpeedConfig")._initialize_params(SimpleNamespace(), probe)
            parsed += 1
    return Section(frozenset(asked), is_complete=bool(asked) and parsed == 2)


_RENAMED: dict[KeyPath, str] = {("aio", "thread_count"): "intra_op_parallelism"}
COMMENT_MARKS = ("_", "#", "//", "$")
_DEEPEST = 8


class UnknownKey(NamedTuple):
    path: KeyPath
    nearest: str | None

    def __str__(self) -> str:
        table = {(): "_REMOVED_TOP_LEVEL_CONFIG_KEYS", ("zero_optimization",): "_REMOVED_ZERO_CONFIG_KEYS"}
        if (reason := (_find(f"runtime.config:{table.get(self.path[:-1])}") or {}).get(self.path[-1])) is not None:
            return f"{'.'.join(self.path)} is no longer a key of DeepSpeed, which says: {reason.strip()}"
        hint = f" Did you mean {self.nearest}?" if self.nearest else ""
        return f"{'.'.join(self.path)} is not a key of this DeepSpeed.{hint}"


def unknown_keys(config: Mapping[str, Any], path: KeyPath = (), parent: Any = None) -> Iterator[UnknownKey]:
    known = section(path, parent or {})
    for key, value in ((str(key), value) for key, value in config.items()):
        if key not in known.keys and (model_at(path) or not key.startswith(COMMENT_MARKS)):
            close = difflib.get_close_matches(key.lower(), known.keys, 1, 0.5 if known.is_complete else 0.85)
            if known.is_complete or close:
                yield UnknownKey(
                    (*path, key), _RENAMED.get((*path, key)) or _misplaced(key, path) or next(iter(close), None)
                )
                continue
        is_free = key.startswith(COMMENT_MARKS) or (*path, key) == ("autotuning", "arg_mappings")
        if isinstance(value, Mapping) and len(path) < _DEEPEST and not is_free:
            yield from unknown_keys(value, (*path, key), config)


def _misplaced(key: str, path: KeyPath) -> str | None:
    """The full name of a key that is right, but in another section."""
    homes = [(), ("zero_optimization",), ("zero_optimization", "offload_param")]
    home = next((home for home in homes if home != path and key in section(home, {}).keys), None)
    return None if home is None else ".".join((*home, key)) + (" at the top level" if not home else "")
