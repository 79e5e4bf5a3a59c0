"""Allocates and fills this rank's share of one parameter's optimizer state."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from safe_modules._runtime.events import listing
from safe_modules.checkpoint._saved_optimizer import Location, SavedOptimizer, assign
from safe_modules.checkpoint._shards import Part


class Misfit(Exception):
    """Why one parameter's saved state cannot be used."""


class ParameterState:
    """Creating one checks the saved state against `template` and requests it from the checkpoint's reader.

    `template` is state of the kind that the optimizer keeps for this parameter, or `None` if that is unknown.
    Its tensors are filled in place.
    """

    def __init__(
        self, saved: SavedOptimizer, parameter: Tensor, parts: list[Part], template: dict[str, Any] | None
    ) -> None:
        self.knows_its_devices = template is not None
        self._reader = saved.reader
        self._parameter = parameter
        self._parts = parts
        self._keys = [saved.keys_by_name.get(saved.name_of(part), {}) for part in parts]
        self._state = _copy_containers(template or {})
        self._read_whole: list[Location] = []
        expected = dict(_leaves(self._state))
        locations = self._keys[0].keys()
        if any(keys.keys() != locations for keys in self._keys):
            raise Misfit("FSDP1 flattens these into one parameter, but they were saved with different kinds of state")
        if not expected.keys() <= locations or (template is not None and not template):
            raise Misfit(f"saved with {_describe(locations)}, but the optimizer keeps {_describe(expected)}")
        for location in locations:
            self._request(location, expected.get(location))

    def _request(self, location: Location, template: Any) -> None:
        keys = [keys[location] for keys in self._keys]
        saved = [metadata for key in keys if (metadata := self._reader.tensor_metadata(key)) is not None]
        template = template if isinstance(template, Tensor) else None
        shapes = [metadata.size for metadata in saved]
        if template is not None and saved:
            per_element = template.dim() > 0 and template.shape == self._parameter.shape
        else:
            per_element = shapes == [part.shape for part in self._parts] and (any(shapes) or location != ("step",))
        if not per_element and type(template) is Tensor and template.dim() > 0 and len(shapes) == 1:
            template = template.new_empty(
                shapes[0]
            )  # Every rank has it whole, and it may have grown, as a history does.
        if per_element:
            wanted = [part.shape for part in self._parts]
        else:
            wanted = [torch.Size() if template is None else template.shape] * len(saved)
        if shapes != wanted:
            raise Misfit(f"{_describe([location])} was saved with shape {_show(shapes)}, which does not fit")
        if per_element and template is None:
            template = torch.zeros_like(self._parameter, dtype=saved[0].properties.dtype)
        if per_element and template is not None and self._parts[0].span is not None:
            for key, part in zip(keys, self._parts, strict=True):
                self._reader.request_span(key, part.shape, part.span, template)  # type: ignore[arg-type]
            assign(self._state, location, template)
        else:
            for key in keys:
                self._reader.request(key, template if saved and key == keys[0] else None)
            self._read_whole.append(location)

    def finish(self, values: dict[str, Any]) -> dict[str, Any]:
        """The state, given what the reader returned."""
        for location in self._read_whole:
            first, *others = (values[keys[location]] for keys in self._keys)
            if not all(other == first for other in others):
                raise Misfit(f"FSDP1 flattens these into one parameter, but their {_describe([location])} differs")
            assign(self._state, location, first)
        return self._state


def _copy_containers(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _copy_containers(value) for key, value in tree.items()}
    return [_copy_containers(value) for value in tree] if isinstance(tree, list) else tree


def _leaves(tree: Any, location: Location = ()) -> Iterator[tuple[Location, Any]]:
    """Walk as a save does: into every dict, and into a list only if it holds tensors or dicts."""
    if isinstance(tree, dict):
        for key, value in tree.items():
            yield from _leaves(value, (*location, str(key)))
    elif isinstance(tree, list) and _holds_more_than_plain_values(tree):
        for position, value in enumerate(tree):
            yield from _leaves(value, (*location, position))
    else:
        yield location, tree


def _holds_more_than_plain_values(value: Any) -> bool:
    return (
        any(map(_holds_more_than_plain_values, value)) if isinstance(value, list) else isinstance(value, Tensor | dict)
    )


def _describe(locations: Any) -> str:
    return listing(".".join(map(str, location)) for location in locations) or "no state"


def _show(shapes: list[torch.Size]) -> str:
    return listing(str(tuple(shape)) for shape in shapes)
