"""Gives each rank of a T5-style attention the position bias of its own heads."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from safe_modules._runtime.state import CopiedSlot
from safe_modules.nn._tp.exchange import Team
from safe_modules.nn._tp.plan import HeadSplitError, describe_split
from safe_modules.nn._tp.shared_gradients import sum_gradients
from safe_modules.nn._tp.splits import Split

_is_hooked: CopiedSlot[bool] = CopiedSlot("narrows_bias")


def is_t5_style(module: nn.Module) -> bool:
    return all(hasattr(module, name) for name in ("compute_bias", "n_heads", "inner_dim", "key_value_proj_dim"))


def narrow_position_bias(
    name: str, module: Any, queries: Split, team: Team, agreement: Callable[[], object], on_repair: Callable[[], object]
) -> None:
    heads = queries.width // module.key_value_proj_dim
    if heads % team.size:
        raise HeadSplitError(
            f"{name}: {describe_split(heads, heads, team.size)}, and cannot be padded: each has a position bias"
        )
    if not _is_hooked.get(module):
        _is_hooked.set(module, True)
        hooks = _OwnHeads(heads, team, agreement, on_repair)
        module.register_forward_pre_hook(hooks.enter)
        module.register_forward_hook(hooks.exit, always_call=True)


class _OwnHeads:
    """Looks at each forward, and changes nothing for longer. A script may divide the counts, or shard the bias, at
    any time before or after it shards the projections.
    """

    def __init__(
        self, heads: int, team: Team, agreement: Callable[[], object], on_repair: Callable[[], object]
    ) -> None:
        self._heads, self._team = heads, team
        self._agreement, self._on_repair = agreement, on_repair
        self._replaced: dict[str, Any] = {}
        self._sums_gradients = False

    def enter(self, module: Any, args: Any) -> None:
        if not module.forward.__module__.startswith("transformers."):  # Code of the script's own may slice the bias.
            return
        whole = {"n_heads": self._heads, "inner_dim": self._heads * module.key_value_proj_dim}
        local: dict[str, Any] = {n: count // self._team.size for n, count in whole.items() if vars(module)[n] == count}
        local["compute_bias"] = functools.partial(self._compute_bias, module, module.compute_bias)
        self._replaced = {name: vars(module).get(name) for name in local}
        vars(module).update(local)

    def exit(self, module: nn.Module, args: Any, output: Any) -> None:
        for name, value in self._replaced.items():
            if value is None:
                del vars(module)[name]
            else:
                vars(module)[name] = value
        self._replaced = {}

    def _compute_bias(self, module: Any, compute: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        bias = compute(*args, **kwargs)
        if bias.shape[-3] != self._heads:
            return bias
        if not self._sums_gradients:
            self._sums_gradients = True
            self._on_repair()
            sum_gradients(module.relative_attention_bias, self._team, self._agreement, surely_partial=True)
            bias = compute(*args, **kwargs)  # The sum is set up in the table's forward.
        return bias.chunk(self._team.size, dim=-3)[self._team.rank]
