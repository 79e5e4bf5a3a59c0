"""Gives each rank of a T5-style attention the position bias of its own heads."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from safe_modules._runtime.state import Slot
from safe_modules.nn._tp.exchange import Team
from safe_modules.nn._tp.plan import HeadSplitError, describe_split
from safe_modules.nn._tp.shared_gradients import sum_gradients
from safe_modules.nn._tp.splits import Split

_is_hooked: Slot[bool] = Slot("narrows_bias")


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
        # Not hooks: the script's own would run between them, and may slice the bias themselves.
        forward = _OwnHeads(heads, team, agreement, on_repair, vars(module).get("forward")).forward
        module.forward = functools.update_wrapper(functools.partial(forward, module), type(module).forward)


class _OwnHeads:
    """Looks at each forward, and changes nothing for longer. A script may divide the counts, or shard the bias, at
    any time before or after it shards the projections.
    """

    def __init__(
        self, heads: int, team: Team, agreement: Callable[[], object], on_repair: Callable[[], object], inner: Any
    ) -> None:
        """`inner` is the forward that the module had of its own, if any."""
        self._heads, self._team, self._inner = heads, team, inner
        self._agreement, self._on_repair = agreement, on_repair
        self._sums_gradients = False

    def forward(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        forward = self._inner or functools.partial(type(module).forward, module)
        origin = getattr(self._inner or type(module).forward, "__module__", "")
        if not origin.startswith("transformers."):  # Code of the script's own may slice the bias.
            return forward(*args, **kwargs)
        whole = {"n_heads": self._heads, "inner_dim": self._heads * module.key_value_proj_dim}
        local: dict[str, Any] = {n: count // self._team.size for n, count in whole.items() if vars(module)[n] == count}
        local["compute_bias"] = functools.partial(self._compute_bias, module, module.compute_bias)
        replaced = {name: vars(module)[name] for name in local if name in vars(module)}
        vars(module).update(local)
        try:
            return forward(*args, **kwargs)
        finally:
            del vars(module)["compute_bias"]
            vars(module).update(replaced)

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
