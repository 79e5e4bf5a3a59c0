"""How large ZeRO-Infinity's swap buffers must be, and how many. Needs neither DeepSpeed nor any weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

PARAMETERS, OPTIMIZER = "zero_optimization.offload_param", "zero_optimization.offload_optimizer"


def size_problem(buffer_size: int, partitions: Mapping[str, int]) -> Iterator[str]:
    """`partitions` are the sizes, by name, of those that go to disk."""
    name = max(partitions, key=partitions.__getitem__, default="")
    if name and partitions[name] > buffer_size:
        yield (
            f"{PARAMETERS}.buffer_size is {buffer_size}, but a rank's partition of {name} has {partitions[name]} "
            f"elements. Set it to at least {partitions[name]}."
        )


def count_problem(
    buffer_count: int, model: Any, is_on_disk: Callable[[Any], bool], reuse_distance: int
) -> Iterator[str]:
    """A parameter keeps its buffer for as long as it is gathered, and the last layers stay so for the backward pass."""
    layers = [own for module in model.modules() if (own := list(module.parameters(recurse=False)))]
    widest = max((sum(map(is_on_disk, layer)) for layer in layers), default=0)

    def kept(passes: int) -> set[Any]:
        found: set[Any] = set()
        distance = 0
        for layer in reversed(layers):
            if distance < reuse_distance:
                found.update(filter(is_on_disk, layer))
            distance += passes * sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in layer)
        return found

    # The later layers run twice before a parameter is used again, or three times with activation checkpointing.
    if buffer_count < max(widest, sum(parameter.requires_grad for parameter in kept(3))):
        enough = min(len(kept(2)) + 2 * widest, sum(map(is_on_disk, model.parameters())))
        other_way = ", or lower stage3_max_reuse_distance" if buffer_count >= widest else ""
        yield (
            f"{PARAMETERS}.buffer_count is {buffer_count}, but a step through all layers holds more partitions from "
            f"disk at once. Set it to {enough}{other_way}."
        )


def optimizer_count_problem(buffer_count: int, states: int, groups_at_once: int) -> Iterator[str]:
    if buffer_count < (needed := (2 + states) * groups_at_once):
        yield (
            f"{OPTIMIZER}.buffer_count is {buffer_count}, but a step holds the weights, gradient and {states} states "
            f"of {groups_at_once} sub-group{'s' * (groups_at_once > 1)} at once. Set it to at least {needed}."
        )


def states_per_parameter(name: str, settings: Mapping[str, Any]) -> int:
    """For an optimizer that is not known, none: too low a guess refuses nothing that works."""
    if "adam" in name.lower() or "lamb" in name.lower():
        return 2 + (settings.get("amsgrad") is True)
    return int("lion" in name.lower() or "adagrad" in name.lower() or bool(settings.get("momentum")))
