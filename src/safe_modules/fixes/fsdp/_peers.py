"""Whether a fix may communicate on the group over which a model is sharded."""

from __future__ import annotations

import torch

from safe_modules._runtime.ranks import Ranks


def all_have(fix_id: str, ranks: Ranks, device: torch.device) -> bool:
    """For a fix that is announced when the model is sharded. Ask after a forward, in which the ranks have met."""
    if not ranks.has_peers:
        return False
    # The host runs ahead of a device, so only a value read from there shows that the forward's all-gather is done.
    ranks.once(f"met for {fix_id}", lambda: torch.zeros((), device=device).item())
    return ranks.all_have(fix_id, have_met=True)
