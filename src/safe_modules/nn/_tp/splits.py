"""How a parallel style divides a layer's activations among the ranks."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard, distribute_module

from safe_modules._runtime.state import Slot

_styles: Slot[Any] = Slot("style")
_LAYOUT_METHODS = {"_prepare_input_fn", "_prepare_output_fn"}


class Split(NamedTuple):
    side: Literal["output", "input", "unknown"]
    """Which activation is a local slice of the features: a column-wise layer's output, or a row-wise layer's input."""

    held: tuple[range, ...] = ()
    """Each rank's features."""

    by_unit: bool = False
    """Split into whole heads, each possibly on several ranks, as transformers' `unit_*` styles do."""

    @property
    def width(self) -> int:
        return self.held[-1].stop


def consecutive(widths: Iterable[int]) -> tuple[range, ...]:
    return tuple(itertools.starmap(range, itertools.pairwise(itertools.accumulate(widths, initial=0))))


def chunks(width: int, ranks: int) -> tuple[range, ...]:
    """As DTensor shards: all of one size, rounded up, until the features run out."""
    size = -(-width // ranks)
    return tuple(range(min(rank * size, width), min((rank + 1) * size, width)) for rank in range(ranks))


class Cut(NamedTuple):
    """How one dimension of a parameter is divided."""

    dim: int
    """Counted from the end."""

    ranks: int
    rank: int

    parts: int = 1
    """Those of a packed weight, each of which is divided by itself."""


def cuts_of(model: Any, layer: nn.Module, parameter: Tensor) -> list[Cut]:
    """Up to 5.15, transformers cuts a parameter only as it loads, so until then it is the layer's style that tells."""
    if isinstance(parameter, DTensor):
        mesh, places = parameter.device_mesh, enumerate(parameter.placements)
        return [
            Cut(dim % parameter.dim() - parameter.dim(), mesh.size(n), mesh.get_local_rank(n), _parts_of(place))
            for n, place in places
            if (dim := getattr(place, "dim", None)) is not None
        ]
    side = vars(layer).get("_hf_tp_plan", "").partition("_")[0]
    if not isinstance(layer, nn.Linear) or side not in ("colwise", "rowwise") or parameter.dim() != 2:
        return []
    return [Cut(-2 if side == "colwise" else -1, model._device_mesh.size(), model._device_mesh.get_local_rank())]


def _parts_of(placement: Any) -> int:
    return int(getattr(placement, "split_factor", 1))


def style_kind(style: Any) -> str:
    """The name of the library's class whose inputs and outputs `style` has."""
    for kind in type(style).__mro__:
        if kind.__module__.startswith(("torch.", "transformers.")) or vars(kind).keys() & _LAYOUT_METHODS:
            return kind.__name__
    return ""


def note_style(layer: nn.Module, style: Any) -> None:
    """torch keeps no record of the style that it gave a layer. A copy of the layer shares the style's hooks."""
    for owner in (layer, *_hooks_of_styles(layer)):
        _styles.set(owner, style)


def noted_style(layer: nn.Module) -> Any:
    return next(filter(None, map(_styles.get, (layer, *_hooks_of_styles(layer)))), None)


def _hooks_of_styles(layer: nn.Module) -> list[Any]:
    hooks = layer._forward_hooks.values()
    return [hook for hook in hooks if getattr(hook, "__module__", None) == distribute_module.__module__]


def noted_split(layer: Any) -> Split | None:
    style = noted_style(layer)
    return style and split_by_style(style, layer, layer.weight.device_mesh.shape[-1])


def split_by_style(style: Any, module: nn.Module, ranks: int) -> Split | None:
    """Reads a style of torch's or of transformers', which share their names. `None` if no activation is a slice."""
    kind = style_kind(style).removeprefix("Local")
    if kind in ("ColwiseParallel", "UnitColwiseParallel") and hasattr(module, "out_features"):
        if not _gives_a_slice(style):
            return None
        split = Split("output", chunks(module.out_features, ranks))  # type: ignore[arg-type]
    elif kind in ("RowwiseParallel", "UnitRowwiseParallel") and hasattr(module, "in_features"):
        if not _takes_a_slice(style):
            return None
        split = Split("input", chunks(module.in_features, ranks))  # type: ignore[arg-type]
    else:
        return Split("unknown") if hasattr(module, "out_features") and "Packed" in kind else None
    if kind.startswith("Unit"):
        units = module._unit_mesh.size(0)  # type: ignore[operator]
        per_unit = chunks(split.width, units)
        return split._replace(held=tuple(per_unit[rank * units // ranks] for rank in range(ranks)), by_unit=True)
    return split


def _gives_a_slice(style: Any) -> bool:
    if hasattr(style, "gather_output"):  # transformers 5.1 to 5.15, whose styles have no layouts.
        return not style.gather_output
    return style.use_local_output and _shards_features(style.output_layouts)


def _takes_a_slice(style: Any) -> bool:
    return not style.split_input if hasattr(style, "split_input") else _shards_features(style.input_layouts)


def _shards_features(layouts: Any) -> bool:
    layout = layouts[0] if isinstance(layouts, tuple) else layouts
    return isinstance(layout, Shard) and layout.dim in (-1, 2)
