"""Adds up an evaluation's loss token by token, where a batch's loss can be shown to be a mean over its tokens."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from safe_modules._runtime.ranks import Ranks

_IGNORED = -100
_LOGITS_AT_ONCE = 1 << 22


class TokenMean:
    def __init__(self, accelerator: Any, loader: Any) -> None:
        self._accelerator, self._loader = accelerator, loader
        self._step_losses: list[float] | None = None
        self._share = getattr(getattr(loader, "batch_sampler", None), "process_index", accelerator.process_index)
        self.is_known = True
        self._sum = self._count = 0.0
        self._weights: set[float] = set()
        """Tokens per example. While they are all alike, stock's mean of means is right."""

    def checking(self, prediction_step: Callable[..., Any]) -> Callable[..., Any]:
        """Only a loss that the step returns as it was computed is part of stock's figure."""

        def checked_step(*args: Any, **kwargs: Any) -> Any:
            computed = self._step_losses = []
            try:
                result = prediction_step(*args, **kwargs)
            finally:
                self._step_losses = None
            returned = [float(result[0])] if isinstance(result[0], Tensor) and result[0].numel() == 1 else []
            self.is_known &= repr(computed) == repr(returned)  # As text, NaN equals NaN.
            return result

        return checked_step

    def add(self, loss: Tensor, outputs: Any, labels: Any, items: float | None, factor: int) -> None:
        """`items` is what the model divided by, if it was told to, and `factor` what Trainer multiplied by."""
        if self._step_losses is None:
            return
        if type(labels) is not Tensor or not labels.dim() or loss.numel() != 1:
            self.is_known = False
            return
        tolerance = 1e-4 if loss.dtype in (torch.float32, torch.float64) else 2e-2
        self._step_losses.append(value := float(loss))
        for sums, counts in token_losses(outputs, labels):
            mean = sum(sums) / (items / factor if items else sum(counts) or 1)
            is_empty = not any(counts) and not value > 0  # The loss of no tokens is 0 or NaN.
            if is_empty or any(math.isclose(value, mean * n, rel_tol=tolerance) for n in (1, factor)):
                real = self._real_examples(len(counts))
                # The model's own loss is what gets weighted. It keeps its small extra terms, and its scale.
                total = sum(sums[:real]) * value / mean if mean else 0.0
                self._note(total, sum(counts[:real]), [*counts[:real], *[0] * (real < len(counts))])
                return
        if items:
            self._note(value * items / factor, items / factor, [items / factor / len(labels)])
        else:
            self.is_known = False

    def _note(self, total: float, count: float, weights: list[Any]) -> None:
        self._sum, self._count = self._sum + total, self._count + count
        self._weights.update(weights if len(self._weights) < 2 else ())

    def _real_examples(self, size: int) -> int:
        """On several ranks, a prepared loader fills its last batches up with examples from the first."""
        state, ranks = self._accelerator.gradient_state, self._accelerator.num_processes
        if (
            ranks == 1
            or state.active_dataloader is not self._loader
            or not state.end_of_dataloader
            or state.remainder <= 0
        ):
            return size
        shares = getattr(self._loader.batch_sampler, "num_processes", ranks)
        if size * shares > (self._loader.total_batch_size or 0):  # The collator makes several rows of an example.
            self.is_known = False
        return max(0, min(size, state.remainder - self._share * size))

    def result(self, ranks: Ranks) -> float | None:
        """`None` where stock's figure must stand. It is a collective."""
        reports = ranks.gather(lambda: (self.is_known, self._sum, self._count, sorted(self._weights)[:2]))
        known, sums, counts, weights = zip(*reports, strict=True)
        if not all(known) or len(set().union(*weights)) < 2 or not sum(counts) or not math.isfinite(sum(sums)):
            return None
        return sum(sums) / sum(counts)


def token_losses(outputs: Any, labels: Tensor) -> Iterator[tuple[list[float], list[int]]]:
    """Each example's cross-entropy and number of tokens: as a causal model aligns its labels, and as others do."""
    logits = outputs.get("logits") if isinstance(outputs, Mapping) else next(iter(outputs[1:2]), None)
    if type(logits) is not Tensor or logits.shape[:-1] != labels.shape or labels.dtype != torch.int64:
        return
    labels = labels.to(logits.device)
    if not ((labels == _IGNORED) | (labels >= 0) & (labels < logits.shape[-1])).all():
        return
    if labels.dim() == 2:
        yield _per_example(logits[:, :-1], labels[:, 1:])
    yield _per_example(logits, labels)


def _per_example(scores: Tensor, targets: Tensor) -> tuple[list[float], list[int]]:
    width = math.prod(targets.shape[1:])
    counts = targets.ne(_IGNORED).reshape(len(targets), width).sum(1).tolist()
    # A few rows at a time, as a float32 copy of all logits may not fit.
    at_once = max(1, _LOGITS_AT_ONCE // max(1, math.prod(scores.shape[1:])))
    sums = [
        cross_entropy(rows.flatten(0, -2).float(), labels.flatten(), reduction="none").view(len(rows), width).sum(1)
        for rows, labels in zip(scores.split(at_once), targets.split(at_once), strict=True)
    ]
    return torch.cat(sums).tolist(), counts
