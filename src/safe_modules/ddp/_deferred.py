"""Keeps the gradients of a deferred step as the reducer would have, had it been given each as it arrived.

The reducer copies a gradient into its bucket at once. So a hook may then free `.grad`, and with
`gradient_as_bucket_view` there is never a second copy of all the gradients.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from safe_modules._runtime.functions import untraced


class BucketView(NamedTuple):
    """Where a gradient lies in its bucket. The reference is weak, since the reducer replaces its buckets."""

    storage: weakref.ref[torch.UntypedStorage]
    offset: int
    stride: tuple[int, ...]


@contextlib.contextmanager
def finding_bucket_views(parameters: Sequence[Tensor], views: dict[int, BucketView]) -> Iterator[None]:
    """Around a call in which the reducer may lay out its buckets, under `gradient_as_bucket_view`.

    It has no accessor for its views, but points every `.grad` that exists at one. So each parameter is lent a zero.
    """
    plain = {index: each for index, each in enumerate(parameters) if type(each) in (nn.Parameter, Tensor)}
    lent = [each for each in plain.values() if each.grad is None]
    for each in lent:
        each.grad = each.new_zeros((), dtype=getattr(each, "grad_dtype", None)).expand(each.shape)
    before = {index: weakref.ref(each.grad) for index, each in plain.items()}
    try:
        yield
        for index, each in plain.items():
            if (view := each.grad) is not None and view is not before[index]():
                views[index] = BucketView(
                    weakref.ref(view.untyped_storage()), int(view.storage_offset()), view.stride()
                )
    finally:
        for each in lent:
            each.grad = None


class DeferredGradients:
    """Those of one backward pass."""

    def __init__(self, parameters: Sequence[Tensor], views: dict[int, BucketView]) -> None:
        self._parameters, self._views = parameters, views
        self._gradients: dict[int, Tensor | None] = {}
        self._in_buckets: set[int] = set()
        self._hooks: dict[int, Any] = {}

    def expect(self, index: int) -> None:
        """Call it just before the gradient is accumulated, so that our hook follows the script's, like DDP's."""
        if index not in self._hooks and self._parameters[index].requires_grad:
            hook = functools.partial(self._keep, index)
            self._hooks[index] = self._parameters[index].register_post_accumulate_grad_hook(hook)

    @untraced
    def _keep(self, index: int, parameter: Tensor) -> None:
        view, gradient = self._views.get(index), parameter.grad
        storage = view and view.storage()
        is_plain = gradient is not None and gradient.layout == torch.strided and not gradient.requires_grad
        if (
            view
            and storage is not None
            and gradient is not None
            and is_plain
            and gradient.untyped_storage() is not storage
        ):
            parameter.grad = (
                gradient.new_empty(0).set_(storage, view.offset, gradient.shape, view.stride).copy_(gradient)
            )
            self._in_buckets.add(index)
        self._gradients[index] = parameter.grad

    def put_back(self) -> None:
        """Undo what hooks have done to `.grad` since the reducer would have read it."""
        for index, gradient in self._gradients.items():
            self._parameters[index].grad = gradient
        self._gradients.clear()

    def before_delivery(self, index: int) -> None:
        """The reducer divides a gradient that is in its bucket, and multiplies any other, which rounds differently."""
        if index in self._in_buckets and (gradient := self._parameters[index].grad) is not None:
            self._parameters[index].grad = gradient.clone()

    def close(self) -> None:
        for handle in self._hooks.values():
            handle.remove()
        self._hooks.clear()
        self._gradients.clear()
