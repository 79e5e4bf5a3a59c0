"""Makes the ranks of ZeRO-1 and ZeRO-2 put the same gradients into their buckets, which are summed by position.

In the first backward pass, the ranks compare what has arrived before each bucket goes out. If they agree throughout,
that order is fixed: from then on a gradient that comes early waits for its turn, one that never comes is zero, and
nothing extra is sent. Ranks that have been seen to differ go on comparing, which keeps stock's buckets whenever
they do agree.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from safe_modules._runtime.ranks import Ranks
from safe_modules.fixes.zero._gradient_buffers import give_zero_gradient


class _BucketStays(Exception):
    """Unwinds stock's call. Going on, it would swap buffers and refill one that another stream may be reducing."""


class GradientOrder:
    def __init__(self, optimizer: Any, ranks: Ranks) -> None:
        self._optimizer, self._ranks = optimizer, ranks
        self._unknown_arguments: tuple[tuple[Any, ...], dict[str, Any]] = (), {}
        self._members = [(p, group) for group, parameters in enumerate(optimizer.bit16_groups) for p in parameters]
        self._numbers = {id(parameter): number for number, (parameter, _) in enumerate(self._members)}
        self._order: list[int] | None = None
        self._may_fix_order = True
        self._begin_pass()

    def _begin_pass(self) -> None:
        self._sent: dict[int, None] = {}
        self._held: set[int] = set()
        self._digest = 0
        self._ranks_differ = self._is_finishing = self.is_sending = False
        self._zeros: set[int] = set()

    def arrive(self, parameter: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """`args` and `kwargs` are whatever else stock was called with."""
        self._unknown_arguments = args, kwargs
        number = self._numbers[id(parameter)]
        if self._gradient(number) is None or number in self._zeros:  # ZeRO-1 announces ours too, when it meets them.
            return
        # A tiled layer announces its gradient once for each tile, and only the last is whole.
        is_whole = getattr(parameter, "ds_grad_is_ready", True)
        if self._order is not None:
            if number in self._sent:
                self._send(number)  # Stock says what is wrong with that.
            elif is_whole:
                self._held.add(number)
                self._send_those_in_turn(self._order)
        elif not self._ranks_differ:  # Once they do, gradients stay with their parameters until the pass ends.
            self._digest = zlib.crc32(number.to_bytes(4, "little"), self._digest)
            self._may_fix_order &= is_whole and number not in self._sent
            try:
                self._send(number)
            except _BucketStays:
                self._sent.pop(number, None)

    def may_reduce(self) -> bool:
        """Called before a bucket goes out."""
        if self._order is None and not self._is_finishing and not self._ranks_differ:
            highest, lowest = self._maximum([self._digest, -self._digest])
            self._ranks_differ = highest != -lowest
        if self._ranks_differ and not self._is_finishing:
            self._take_back()
            if self.is_sending:
                raise _BucketStays
            return False
        return True

    def finish(self, epilogue: Callable[[], None]) -> bool:
        """Run stock's end of a pass. Returns whether this rank's gradients needed any help."""
        try:
            is_regular = self._finish_compared() if self._order is None else self._finish_fixed(self._order)
            epilogue()
            return not is_regular
        finally:
            self._begin_pass()

    def _finish_compared(self) -> bool:
        # ZeRO-1 keeps the gradients of earlier micro-batches, which no hook announces if the last one skips them.
        left_out = self._unsent()
        self._digest = zlib.crc32(repr(left_out).encode(), self._digest)
        self.may_reduce()
        self._is_finishing = True
        if self._ranks_differ:
            self._send_what_any_rank_has()
        else:
            for number in left_out:
                self._send(number)
        is_regular = not self._ranks_differ and not left_out
        if is_regular and self._may_fix_order:
            self._order = list(self._sent)
        self._may_fix_order = False
        return is_regular

    def _finish_fixed(self, order: list[int]) -> bool:
        self._is_finishing = True
        is_regular = len(self._sent) == len(order) and not self._zeros and not self._held
        for number in order[len(self._sent) :]:
            self._send(number)
        # Parameters that had no gradient in the first pass are not worth a bucket of zeros in every other.
        if len(order) < len(self._members) and self._maximum([not is_regular or bool(self._unsent())])[0]:
            self._send_what_any_rank_has()
            self._order = None
            return False
        return is_regular

    def _send_those_in_turn(self, order: list[int]) -> None:
        while len(self._sent) < len(order):
            number = order[len(self._sent)]
            if number not in self._held and self._members[number][0].requires_grad:
                return
            self._held.discard(number)
            self._send(number)

    def _send_what_any_rank_has(self) -> None:
        mine = set(self._unsent())
        for number, is_anyones in enumerate(self._maximum([number in mine for number in range(len(self._members))])):
            if is_anyones:
                self._send(number)

    def _unsent(self) -> list[int]:
        if len(self._sent) == len(self._members):
            return []
        return [n for n in range(len(self._members)) if n not in self._sent and self._gradient(n) is not None]

    def _gradient(self, number: int) -> Tensor | None:
        return self._optimizer.get_gradient_for_reduction(self._members[number][0])

    def _send(self, number: int) -> None:
        optimizer, (parameter, group) = self._optimizer, self._members[number]
        if self._is_finishing:  # On a rank with no gradient at all, no hook has made the buckets.
            getattr(optimizer, "setup_buckets", optimizer.backward_prologue)()
        if self._gradient(number) is None:
            self._zeros.add(number)
            give_zero_gradient(optimizer, parameter)
        self._sent[number] = None
        self.is_sending, (args, kwargs) = True, self._unknown_arguments
        try:
            optimizer.reduce_independent_p_g_buckets_and_remove_grads(parameter, group, *args, **kwargs)
        finally:
            self.is_sending = False

    def _take_back(self) -> None:
        """Empty the buckets. Their gradients are views of buffers that are about to be reused."""
        for bucket in self._optimizer.ipg_buckets.values():
            for group, position, _ in bucket.params:
                self._sent.pop(self._numbers[id(self._optimizer.bit16_groups[group][position])], None)
            for gradient in bucket.grads:
                gradient.data = gradient.data.clone()
            index = bucket.index
            bucket.clear()
            bucket.index = index  # The other buffer may still be being reduced.
        self._optimizer.extra_large_param_to_reduce.clear()

    def _maximum(self, values: list[Any]) -> list[int]:
        return self._ranks.largest(values, self._members[0][0].device)
