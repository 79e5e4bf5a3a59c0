"""Moves columns of activations between ranks, differentiably, in one collective."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class Team:
    """The ranks of one tensor-parallel group. A copy of a model shares it, as a process group cannot be copied."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)

    def __deepcopy__(self, memo: dict[int, Any]) -> Team:
        return self


class Piece(NamedTuple):
    peer: int
    start: int
    width: int


class Route(NamedTuple):
    """How this rank gets from the columns that it holds to those that it wants."""

    sent: tuple[Piece, ...]
    received: tuple[Piece, ...]
    width_before: int
    width_after: int

    is_local: bool
    """No rank needs another's columns, so none makes a collective."""

    def reversed(self) -> Route:
        return Route(self.received, self.sent, self.width_after, self.width_before, self.is_local)


def plan_route(held: Sequence[range], wanted: Sequence[range], rank: int, padding: int) -> Route:
    """Both arguments give each rank's columns. A rank that wants none gets `padding` columns of zeros."""

    def overlaps(mine: range, theirs: Sequence[range], peers: Sequence[int]) -> tuple[Piece, ...]:
        bounds = ((peer, max(mine.start, theirs[peer].start), min(mine.stop, theirs[peer].stop)) for peer in peers)
        return tuple(Piece(peer, start - mine.start, stop - start) for peer, start, stop in bounds if start < stop)

    is_local = all(not w or (h.start <= w.start and w.stop <= h.stop) for h, w in zip(held, wanted, strict=True))
    peers = [rank] if is_local else range(len(held))
    sent, received = overlaps(held[rank], wanted, peers), overlaps(wanted[rank], held, peers)
    return Route(sent, received, len(held[rank]), len(wanted[rank]) or padding, is_local)


def exchange(team: Team, routes: Sequence[Route], tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Send each tensor's last dimension along its route. In backward, the copies of a column are summed."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _Exchange.apply(team, tuple(routes), *tensors)
    return _move(team, routes, tensors)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, team: Team, routes: tuple[Route, ...], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.team, ctx.routes = team, routes
        return _move(team, routes, tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *exchange(ctx.team, [route.reversed() for route in ctx.routes], gradients)


def _move(team: Team, routes: Sequence[Route], tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    outputs = [t.new_zeros(*t.shape[:-1], route.width_after) for t, route in zip(tensors, routes, strict=True)]
    sources = _views_by_peer(team, tensors, [route.sent for route in routes])
    targets = _views_by_peer(team, outputs, [route.received for route in routes])
    if not all(route.is_local for route in routes):
        arrived = _all_to_all(team, sources, targets, like=tensors[0])
        sources = [sources[peer] if peer == team.rank else arrived[peer] for peer in range(team.size)]
    for peers_sources, peers_targets in zip(sources, targets, strict=True):
        for source, target in zip(peers_sources, peers_targets, strict=True):
            target.add_(source)
    return tuple(outputs)


def _views_by_peer(team: Team, tensors: Sequence[Tensor], pieces: Sequence[Sequence[Piece]]) -> list[list[Tensor]]:
    views: list[list[Tensor]] = [[] for _ in range(team.size)]
    for tensor, tensors_pieces in zip(tensors, pieces, strict=True):
        for peer, start, width in tensors_pieces:
            views[peer].append(tensor.narrow(-1, start, width))
    return views


def _all_to_all(
    team: Team, sources: list[list[Tensor]], targets: list[list[Tensor]], like: Tensor
) -> list[list[Tensor]]:
    """Only ranks that share a head send each other anything, and a rank's own columns stay off the wire."""
    sources, targets = ([[] if p == team.rank else v for p, v in enumerate(side)] for side in (sources, targets))
    send_sizes, receive_sizes = ([sum(v.numel() for v in views) for views in side] for side in (sources, targets))
    outbox, inbox = like.new_empty(sum(send_sizes)), like.new_empty(sum(receive_sizes))
    for slots, views in zip(_carve(outbox, sources), sources, strict=True):
        for slot, view in zip(slots, views, strict=True):
            slot.copy_(view)
    dist.all_to_all_single(inbox, outbox, receive_sizes, send_sizes, group=team.group)
    return _carve(inbox, targets)


def _carve(buffer: Tensor, views_by_peer: list[list[Tensor]]) -> list[list[Tensor]]:
    slots: list[list[Tensor]] = []
    position = 0
    for views in views_by_peer:
        slots.append([])
        for view in views:
            slots[-1].append(buffer.narrow(0, position, math.prod(view.shape)).view(view.shape))
            position += view.numel()
    return slots
