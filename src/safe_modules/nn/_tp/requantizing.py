"""Gives each rank's chunk of a weight that torchao has quantized the scales of the whole weight."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from safe_modules.nn._tp.splits import chunks, cuts_of


class Chunk(NamedTuple):
    dim: int
    features: range
    width: int

    def of(self, whole: Tensor) -> Tensor:
        return whole[(slice(None),) * self.dim + (slice(self.features.start, self.features.stop),)]


def planned_chunks(model: nn.Module) -> dict[str, Chunk]:
    """This rank's part of each linear layer. Ask before the load, which leaves no DTensor where it quantizes."""
    planned = {}
    for name, layer in model.named_modules():
        cuts = cuts_of(model, layer, layer.weight) if isinstance(layer, nn.Linear) else []
        if len(cuts) == 1 and cuts[0].parts == 1:
            dim, width = cuts[0].dim % 2, layer.weight.shape[cuts[0].dim]
            planned[name] = Chunk(dim, chunks(width, cuts[0].ranks)[cuts[0].rank], width)
    return planned


def is_scaled_apart(weight: Any, chunk: Chunk) -> bool:
    """Whether one scale spans the whole chunk, and so might span more in one process."""
    blocks = getattr(weight, "block_size", ())
    return len(blocks) == 2 and blocks[chunk.dim] == len(chunk.features) < chunk.width


def scales_its_input_apart(weight: Any, chunk: Chunk) -> bool:
    """A row-wise layer sees only a chunk of each input, and so finds another scale for it in each forward."""
    return chunk.dim == 1 and getattr(weight, "act_quant_kwargs", None) is not None


def requantize(layer: Any, chunk: Chunk, whole: Tensor, quantize: Callable[[Tensor], object]) -> bool:
    """`quantize` makes a tensor the layer's weight. Returns whether `whole` was the layer's, and could be cut."""
    loaded: Any = layer.weight
    whole = whole.to(loaded.device, loaded.dtype)
    try:
        quantize(chunk.of(whole).contiguous())
        if layer.weight.dequantize().equal(loaded.dequantize()):  # Otherwise the loader has converted it on the way.
            quantize(whole)
            cut = chunk.of(layer.weight.detach()).clone().contiguous()  # A view would keep the whole alive.
            loaded = nn.Parameter(cut, requires_grad=False)
            vars(loaded)["_is_hf_initialized"] = True  # Or transformers would go on to initialize it.
            return True
    except (RuntimeError, AssertionError):  # Not every packed format can be unpacked, or cut there.
        pass
    finally:
        layer.weight = loaded
    return False
