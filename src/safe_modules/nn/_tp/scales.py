"""Whether each rank's chunk of a block-quantized weight comes with its own scales."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from safe_modules.nn._tp.splits import chunks, cuts_of


def scales_follow(width: int, block: int, ranks: int) -> bool:
    """Weight and scales are cut into equal chunks separately, and a kernel counts its blocks from its chunk's start."""
    for features, scales in zip(chunks(width, ranks), chunks(-(-width // block), ranks), strict=True):
        needed = range(features.start // block, -(-features.stop // block))
        is_on_the_grid = features.start % block == 0 or len(needed) == 1
        if features and not (is_on_the_grid and scales.start == needed.start and len(scales) >= len(needed)):
            return False
    return True


def misplaced_scales(model: nn.Module) -> Iterator[str]:
    """Describes each weight for which they do not."""
    for prefix, module in model.named_modules():
        blocks: Any = getattr(module, "block_size", None)
        for name, weight in module._parameters.items() if isinstance(blocks, list | tuple) else ():
            scales = module._parameters.get(f"{name}_scale_inv")
            if weight is None or scales is None or weight.element_size() > 1:
                continue
            for dim, ranks, _, parts in cuts_of(model, module, weight) if cuts_of(model, module, scales) else ():
                # Otherwise it is split by experts, or is not laid out as the blocks say, as with two values to a byte.
                if dim not in (-2, -1) or scales.shape[dim] != -(-weight.shape[dim] // blocks[dim]):
                    continue
                width, block = weight.shape[dim] // parts, blocks[dim]
                if not scales_follow(width, block, ranks):
                    fit = ", ".join(str(n) for n in range(1, 2 * ranks + 1) if scales_follow(width, block, n))
                    yield (
                        f"{prefix}.{name} has a scale for each {block} of {width} features, and {ranks} ranks would "
                        f"cut through those blocks (rank counts that would not: {fit})"
                    )
