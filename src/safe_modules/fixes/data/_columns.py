"""Joins the ranks' dicts of a batch into one, key by key."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy
import torch

_SEQUENCES = list, tuple, torch.Tensor, numpy.ndarray


def join(shares: list[Any], keep: int | None, device: torch.device) -> Any:
    """`keep` is how many examples are real, in a last batch that was filled up."""
    first = shares[0]
    if isinstance(first, Mapping):
        if any(not isinstance(share, Mapping) or share.keys() != first.keys() for share in shares):
            keys = [list(share) if isinstance(share, Mapping) else share for share in shares]
            raise ValueError(f"gather_for_metrics needs the same keys on every rank, but got {keys}")
        return {key: join([share[key] for share in shares], keep, device) for key in first}
    if any(isinstance(share, _SEQUENCES) != isinstance(first, _SEQUENCES) for share in shares):
        return shares[:keep]
    is_array = isinstance(first, torch.Tensor | numpy.ndarray) and all(type(share) is type(first) for share in shares)
    if is_array and len({share.shape[1:] for share in shares}) == 1:
        if isinstance(first, numpy.ndarray):
            return numpy.concatenate([numpy.atleast_1d(share) for share in shares])[:keep]
        return torch.cat([torch.atleast_1d(share.to(device)) for share in shares])[:keep]
    if isinstance(first, _SEQUENCES):
        return [example for share in shares for example in share][:keep]
    return shares[:keep]  # One value from each rank.
