"""Gives an attention layer whole heads on every rank, without changing its weights or its code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from safe_modules.nn._tp.decoding import ReplicatedWeights
from safe_modules.nn._tp.exchange import Route, Team, exchange, plan_route
from safe_modules.nn._tp.plan import HeadSplitError, RankHeads, Uneven, describe_split, plan_heads
from safe_modules.nn._tp.splits import noted_split
from safe_modules.nn._tp.survey import KEYS, OUTPUTS, VALUES, Attention


def align(
    attentions: Iterable[Attention],
    team: Team,
    uneven: Uneven,
    announce: Callable[[], Callable[[], object]] | None = None,
) -> list[Attention]:
    """Align the layers that need it, and return them. If one cannot be aligned, none is changed.

    `announce` is called if any does, and what it returns is called before the first exchange.
    """
    unaligned = (attention for attention in attentions if alignment_of(attention.module) is None)
    pending = [(attention, plan) for attention in unaligned if (plan := _plan(attention, team.size, uneven))]
    before_first_use = announce() if pending and announce else None
    for attention, plan in pending:
        Alignment(attention, plan, team, before_first_use).install(attention.module)
    return [attention for attention, _ in pending]


def alignment_of(module: nn.Module) -> Alignment | None:
    owners = (getattr(hook, "__self__", None) for hook in module._forward_pre_hooks.values())
    return next((owner for owner in owners if isinstance(owner, Alignment)), None)


def local_kv_heads(module: Any) -> int | None:
    """How many key heads this rank computes, for an attention that we aligned or that torch split evenly."""
    if alignment := alignment_of(module):
        return len(alignment.heads.kv_heads) or 1
    split = noted_split(module.k_proj) if "k_proj" in module._modules and hasattr(module, "head_dim") else None
    return None if split is None else len(split.held[0]) // module.head_dim


def _plan(attention: Attention, ranks: int, uneven: Uneven) -> list[RankHeads] | None:
    """Each rank's heads, or `None` if the layout in force is right as it is."""
    heads, kv_heads = attention.num_heads, attention.num_kv_heads
    splits = attention.splits.values()
    if heads % ranks == 0 and kv_heads % ranks == 0:
        return None
    if all(split.by_unit for split in splits) and len({len(set(split.held)) for split in splits}) == 1:
        return None
    try:
        # Ranks that hold the same unit of queries are replicas, and compute the same heads.
        queries = next(split for name, split in attention.splits.items() if name not in KEYS + VALUES)
        shares = len(set(queries.held)) if queries.by_unit else ranks
        by_unit = all(attention.splits[name].by_unit for name in attention.named(KEYS + VALUES) or [*attention.splits])
        plan = plan_heads(heads, kv_heads, shares, "pad" if by_unit and heads % shares == 0 else uneven)
        if obstacle := attention.obstacle():
            raise HeadSplitError(f"{describe_split(heads, kv_heads, ranks)}, and cannot be padded: {obstacle}")
    except HeadSplitError as error:
        raise HeadSplitError(f"{attention.name}: {error}") from None
    return [plan[rank * shares // ranks] for rank in range(ranks)]


class Alignment:
    """While the attention's forward runs, its projections are shadowed by calls that exchange their activations.

    They are looked up at each forward, so an adapter that wraps a projection later ends up inside the exchange.
    """

    def __init__(
        self, attention: Attention, plan: list[RankHeads], team: Team, before_first_use: Callable[[], object] | None
    ) -> None:
        self.heads = plan[team.rank]
        self._team = team
        self._before_first_use = before_first_use
        self._routes: dict[str, Route] = {}
        kv_ranges = [range(share.kv_heads[0], share.kv_heads[-1] + 1) if share.kv_heads else range(0) for share in plan]
        for name, split in attention.splits.items():
            is_kv = name in KEYS + VALUES
            wanted = kv_ranges if is_kv else [share.query_heads for share in plan]
            size = split.width // (attention.num_kv_heads if is_kv else attention.num_heads)
            columns = [range(heads.start * size, heads.stop * size) for heads in wanted]
            if tuple(columns) != split.held:
                route = plan_route(split.held, columns, team.rank, padding=size)
                self._routes[name] = route.reversed() if name in OUTPUTS else route
        self._kv_names = attention.named(KEYS) + attention.named(VALUES)
        self._slots = [head - self.heads.kv_heads[0] for head in self.heads.kv_heads] or [0]
        self._shadowed = list(dict.fromkeys([*self._routes, *self._kv_names]))
        self._sends_kv = len(self._kv_names) == 2 and not any(
            name not in self._routes or self._routes[name].is_local for name in self._kv_names
        )
        self._replicas = ReplicatedWeights()
        self._output_width = next(attention.splits[name].width for name in attention.named(OUTPUTS))
        self._output_head_dim = self._output_width // attention.num_heads
        self._cache: Any = None
        self._values: tuple[Tensor, Tensor] | None = None

    def install(self, module: nn.Module) -> None:
        module.register_forward_pre_hook(self._enter, with_kwargs=True)
        module.register_forward_hook(self._exit, always_call=True)
        queries, per_slot = len(self.heads.query_heads) or 1, self.heads.queries_per_kv_head
        counts = dict.fromkeys(("num_heads", "num_attention_heads", "n_heads", "n_local_heads"), queries)
        counts |= dict.fromkeys(
            ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_local_kv_heads"), len(self._slots)
        )
        if self._kv_names:
            counts |= dict.fromkeys(("num_key_value_groups", "n_rep"), per_slot)
        if vars(module).get("hidden_size") in (self._output_width, self._output_width // self._team.size):
            counts["hidden_size"] = queries * self._output_head_dim  # Older code reshapes the attended heads to it.
        vars(module).update({name: count for name, count in counts.items() if name in vars(module)})

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling():
            if self._before_first_use is not None:
                self._before_first_use()
                self._before_first_use = None
            self._cache = next((value for value in (*args, *kwargs.values()) if hasattr(value, "get_seq_length")), None)
        for name in self._shadowed:
            module.__dict__[name] = _Shadow(module._modules[name], functools.partial(self._project, module, name))

    def _exit(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        for name in self._shadowed:
            module.__dict__.pop(name, None)
        self._cache = self._values = None

    def _project(self, module: Any, name: str, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        projection = module._modules[name]
        if name in OUTPUTS:
            return projection(self._send([name], [input])[0], *args, **kwargs)
        if self._sends_kv and name in KEYS and not args and not kwargs:
            keys, values = self._keys_and_values([module._modules[name] for name in self._kv_names], input)
            self._values = (input, values)
            return self._fill_slots(keys)
        if name in VALUES and self._values is not None and self._values[0] is input:
            return self._fill_slots(self._values[1])
        output = projection(input, *args, **kwargs)
        output = self._send([name], [output])[0] if name in self._routes else output
        return self._fill_slots(output) if name in self._kv_names else output

    def _keys_and_values(self, projections: list[nn.Module], input: Tensor) -> tuple[Tensor, ...]:
        """Values are computed early, to travel in the same collective as the keys."""
        send = functools.partial(self._send, self._kv_names)
        if self._cache is not None:
            decoded = self._replicas.decode(projections, input, self._cache, send)
            if decoded is not None:
                return decoded
        outputs = [projection(input) for projection in projections]
        if not torch.compiler.is_compiling():
            self._replicas.observe(input, outputs[0])
        return send(outputs)

    def _send(self, names: list[str], tensors: list[Tensor]) -> tuple[Tensor, ...]:
        return exchange(self._team, [self._routes[name] for name in names], tensors)

    def _fill_slots(self, heads: Tensor) -> Tensor:
        distinct = self._slots[-1] + 1
        if distinct == len(self._slots):
            return heads
        blocks = heads.chunk(distinct, dim=-1)
        return torch.cat([blocks[slot] for slot in self._slots], dim=-1)


class _Shadow:
    """Stands in for a projection. Attention code may also read its attributes, such as the weight's dtype."""

    def __init__(self, projection: nn.Module | None, call: Callable[..., Tensor]) -> None:
        self._projection = projection
        self._call = call

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._projection, name)
