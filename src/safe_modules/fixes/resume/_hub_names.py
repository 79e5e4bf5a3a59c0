"""Loads weights that transformers saved in the hub's layout into a model that is already built."""

from __future__ import annotations

import copy
import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys

from safe_modules._runtime.events import deliberate, listing


class _Route(NamedTuple):
    """Where one saved tensor goes: straight to `name`, or with others through a converter."""

    name: str
    converter: Any = None
    pattern: str | None = None


def _routes_by_transforms(model: Any, keys: Collection[str], names: Mapping[str, Any]) -> Iterator[dict[str, _Route]]:
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    # First what a save of this model reverts. Then all that it may have, if the saved one was built in another way.
    own = getattr(model, "_weight_conversions", None)
    for transforms in (own, None) if own is not None else (None,):
        transforms = get_model_conversion_mapping(model) if transforms is None else copy.deepcopy(transforms)
        renamings = [transform for transform in transforms if isinstance(transform, loading.WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, loading.WeightConverter)]
        routes = {}
        for key in sorted(keys, key=loading.dot_natural_key):  # The order in which experts are stacked.
            name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, names)
            renamed = loading.rename_source_key(key, renamings, [])[0] if pattern is not None else key
            # Submodels may have converters with one pattern, and only their scopes tell them apart.
            converter = pattern and next(c for c in converters if c.rename_source_key(renamed)[1] is not None)
            routes[key] = _Route(name, converter, pattern) if name in names else _Route(key)
        yield routes


def _candidate_routes(model: Any, keys: Collection[str], names: Mapping[str, Any]) -> Iterator[dict[str, _Route]]:
    from transformers import PreTrainedModel

    if isinstance(model, PreTrainedModel):
        if not hasattr(model, "_get_key_renaming_mapping"):
            yield from _routes_by_transforms(model, keys, names)
        elif not all(key in names for key in keys):  # transformers 4 only renames.
            renamed = model._get_key_renaming_mapping(list(keys), getattr(model, "_checkpoint_conversion_mapping", {}))
            yield {key: _Route(renamed[key] if renamed[key] in names else key) for key in keys}
    yield {key: _Route(key) for key in keys}


def _sharded_keys(folder: Path, first_shard: Collection[str]) -> Collection[str]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return first_shard
    for name in ("model.safetensors.index.json", "pytorch_model.bin.index.json"):
        if (folder / name).is_file():
            return json.loads((folder / name).read_text(encoding="utf-8"))["weight_map"]
    return first_shard


class WeightLoader:
    """Takes the place of `model.load_state_dict` while the files in `folder` are passed to it, one at a time.

    Beside a file, it holds the tensors that wait for another file's, and one converted weight.
    """

    def __init__(self, model: nn.Module, folder: str) -> None:
        self._model: Any = model
        self._folder = Path(folder)
        self._load: Callable[..., Any] = model.load_state_dict
        self._routes: dict[str, _Route] = {}
        self._weights: dict[str, Any] = {}
        self._waiting: dict[str, Tensor] = {}
        self._restored: set[str] = set()
        self._unplaced: dict[str, tuple[int, ...]] = {}
        self.translates = False

    def _plan(self, first_shard: Collection[str]) -> None:
        keys = _sharded_keys(self._folder, first_shard)
        if hasattr(self._model, "_orig_mod") and not any(key.startswith("_orig_mod.") for key in keys):
            self._model = self._model._orig_mod  # Trainer saves a compiled model without its wrapper.
            self._load, self.translates = self._model.load_state_dict, True
        self._weights = self._model.state_dict(keep_vars=True)
        for routes in _candidate_routes(self._model, keys, self._weights):
            if not self._routes or self._misses(routes) < self._misses(self._routes):
                self._routes = routes
            if not self._misses(self._routes):
                break
        self.translates |= any(route != _Route(key) for key, route in self._routes.items())

    def _misses(self, routes: dict[str, _Route]) -> int:
        return sum(route.name not in self._weights for route in routes.values())

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        if not self._routes:
            self._plan(state_dict)
        if not self.translates:
            return self._note(state_dict, self._load(state_dict, *args, **kwargs))
        plain = {}
        for key, tensor in state_dict.items():
            route = self._routes.get(key, _Route(key))
            if route.converter is None:
                plain[route.name] = tensor
            else:
                self._waiting[key] = tensor
        self._note(plain, self._load(plain, strict=False))
        sources: dict[str, list[str]] = {}
        for key, route in self._routes.items():
            if route.converter is not None:
                sources.setdefault(route.name, []).append(key)
        for name, keys in sources.items():
            if all(key in self._waiting for key in keys):
                converted = self._convert(name, keys)
                self._note(converted, self._load(converted, strict=False))
        return self.result()

    def _convert(self, name: str, keys: list[str]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self._routes[keys[0]].converter)
        for key in keys:
            converter.add_tensor(name, key, self._routes[key].pattern, self._waiting.pop(key))
        converted = converter.convert(name, model=self._model, config=self._model.config)
        return {target: value[0] if isinstance(value, list) else value for target, value in converted.items()}

    def _note(self, state_dict: Mapping[str, Any], result: Any) -> Any:
        """Goes by the load's result, since a model's own hooks may rename what they are given."""
        self._restored |= self._weights.keys() - set(getattr(result, "missing_keys", ()))
        for key in getattr(result, "unexpected_keys", ()):
            self._unplaced[key] = tuple(getattr(state_dict.get(key), "shape", ()))
        return result

    def result(self) -> _IncompatibleKeys:
        return _IncompatibleKeys([name for name in self._weights if name not in self._restored], list(self._unplaced))

    def check(self) -> None:
        """Raise if weights stayed as they were, while tensors that could be theirs found no place."""
        restored = {id(self._weights[name]) for name in self._restored}  # A tied weight is saved once.
        never_saved = getattr(self._model, "_keys_to_ignore_on_save", None) or ()
        left = {
            id(weight): (name, weight)
            for name, weight in self._weights.items()
            if isinstance(weight, Tensor) and id(weight) not in restored and name not in never_saved
        }.values()
        obsolete = getattr(self._model, "_keys_to_ignore_on_load_unexpected", None) or ()
        spare = {key: shape for key, shape in self._unplaced.items() if not any(re.search(p, key) for p in obsolete)}
        if not left or not spare:
            return
        same_size = sum(weight.numel() for _, weight in left) == sum(map(math.prod, spare.values()))
        if same_size or any(tuple(weight.shape) in spare.values() for _, weight in left):
            raise deliberate(
                ValueError(
                    f"the checkpoint in {self._folder} holds weights under names that the model does not have.\n"
                    f"  not restored: {listing(name for name, _ in left)}\n  not used: {listing(spare)}"
                )
            )
