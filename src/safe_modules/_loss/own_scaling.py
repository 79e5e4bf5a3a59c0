"""Finds out whether a model that ignores `num_items_in_batch` has a script that makes up for Trainer's factor.

In training, the last nodes of the loss's graph show such a division. An evaluation has no graph, and a compiled one
hides its nodes, so there the loss is held against the logits' cross-entropy. Any doubt leaves the loss as it is. A
callback that divides the gradients shows in their norm.
"""

from __future__ import annotations

import contextlib
import math
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from safe_modules._loss.eval_loss import token_losses

_VOTERS = 16
_MOST_NODES = 200
_LIBRARIES = {"accelerate", "peft", "safe_modules", "torch", "transformers"}
_TOLERANCE = 0.01  # A factor may be held in bfloat16.

# Nodes that hand the gradient on unscaled. Those of the second kind wrap many tensors, and pair inputs with outputs.
_TRANSPARENT = {"Add", "Sub", "Neg", "Mean", "ToCopy", "Clone", "Alias", "View", "Squeeze", "Unsqueeze", "Stack", "Cat"}
_WRAPPERS = {"_DDPSink", "BackwardHookFunction", "PreBackwardFunctionForModule"}
_REDUCTIONS: dict[int | None, str] = {0: "none", 1: "mean", 2: "sum"}


class OwnScaling:
    """The micro-batches of one Trainer vote, since a divisor that depends on the data may equal a factor by chance."""

    def __init__(self, model: Any) -> None:
        self._is_librarys = _has_librarys_loss(model)
        self._votes: list[bool | None] = []
        self._evaluations_are_left_alone = False
        self._callback_divides: bool | None = None
        self._step: tuple[int, Collection[int]] | None = None

    def is_ruled_out(self, loss: Tensor, outputs: Any, labels: Any, factors: Collection[int], ranks: int) -> bool:
        """`loss` is the model's, as Trainer has multiplied it by `ranks`."""
        is_training = torch.is_grad_enabled()
        if is_training and self._callback_divides:
            return False
        if self._is_librarys:
            return True
        if not self._votes or (is_training and len(self._votes) < _VOTERS):
            divides = _graph_divides(loss, ranks, factors)
            if divides is None:
                divides = _value_is_divided(loss.detach() / ranks, outputs, labels, factors)
            self._votes.append(divides)
        is_plain = self._votes.count(False) > self._votes.count(True)
        if is_training:
            return is_plain
        self._evaluations_are_left_alone |= not is_plain  # They are compared with each other, so they keep one scale.
        return not self._evaluations_are_left_alone

    def gradient_is_divided(self, factor: int, factors: Collection[int]) -> None:
        self._step = factor, factors

    @contextlib.contextmanager
    def watching_callbacks(self, model: Any) -> Iterator[None]:
        """Around `on_pre_optimizer_step`. If they divide the first gradient as well, our division is taken back."""
        if self._step is None or self._callback_divides is not None:
            yield
            return
        factor, factors = self._step
        before = _norm_of([each.grad for each in model.parameters() if each.grad is not None])
        yield
        gradients = [each.grad for each in model.parameters() if each.grad is not None]
        if math.isfinite(before):  # A run in float16 begins with steps that overflow.
            self._callback_divides = before > 0 and _is_one_over(_norm_of(gradients) / before, factors, 1e-3)
        for gradient in gradients if self._callback_divides else ():
            gradient.detach().mul_(factor)


def _has_librarys_loss(model: Any) -> bool:
    """transformers' heads never make up for the factor, though some halve a sum of two losses."""
    while (inner := model._modules.get("_fsdp_wrapped_module", model._modules.get("_orig_mod"))) is not None:
        model = inner
    layers = [model, model.get_base_model()] if type(model).__module__.startswith("peft.") else [model]
    functions = [vars(layers[-1]).get("_loss_function"), getattr(type(layers[-1]), "loss_function", None)]
    for layer in layers:
        functions += [type(layer).__call__, layer.forward, *layer._forward_hooks.values()]
    return all(map(_is_librarys, functions))


def _is_librarys(function: Any) -> bool:
    """With all that it wraps. `functools.wraps` copies `__module__`, so this goes by the globals."""
    if function is None:
        return True
    if inner := next(filter(None, (getattr(function, name, None) for name in ("__func__", "func", "fget"))), None):
        return _is_librarys(inner)
    home = getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
    return home.partition(".")[0] in _LIBRARIES and _is_librarys(getattr(function, "__wrapped__", None))


def _norm_of(gradients: list[Tensor]) -> float:
    """Of this rank's shards. Taking it whole would be a collective."""
    shards = (each.to_local() if hasattr(each, "to_local") else each for each in gradients if not each.is_sparse)
    norms = [torch.linalg.vector_norm(each, dtype=torch.promote_types(each.dtype, torch.float32)) for each in shards]
    return math.hypot(*map(float, norms))


def _graph_divides(loss: Tensor, ranks: int, factors: Collection[int]) -> bool | None:
    """Follows each term of the loss down to where it is no longer a weighted sum. `None` if the graph does not say."""
    if loss.grad_fn is None:
        return None
    is_hidden = False
    # `weight` is the term's, relative to a plain mean. A sum that is divided by its count thus comes out at one.
    paths: deque[tuple[Any, int, float, bool]] = deque([(loss.grad_fn, loss.output_nr, 1 / ranks, False)])
    for _ in range(_MOST_NODES):
        if not paths:
            break
        node, output, weight, has_met_a_factor = paths.popleft()
        kind = type(node).__name__.rpartition("Backward")[0]
        is_hidden |= kind == "CompiledFunction" and not has_met_a_factor
        step, goes_on = _weight_of(kind, node, is_a_mean=_is_one_over(weight, [1]))
        weight *= step
        has_met_a_factor |= _is_one_over(step, factors) or _is_one_over(weight, factors)
        if goes_on:
            edges = node.next_functions[output : output + 1] if kind in _WRAPPERS else node.next_functions
            paths += [(below, number, weight, has_met_a_factor) for below, number in edges if below is not None]
        elif has_met_a_factor and not _is_one_over(weight, [1]):
            return True
    return None if is_hidden else False


def _weight_of(kind: str, node: Any, is_a_mean: bool) -> tuple[float, bool]:
    """What the node multiplies a mean by, and whether the weighted sum goes on below it.

    A mask, or ignored labels, lower the count of a sum. They count for nothing in what `is_a_mean` already.
    """
    if kind in _TRANSPARENT or kind in _WRAPPERS:
        return 1.0, True
    if kind == "Sum":
        sizes = node._saved_self_sym_sizes
        dimensions = getattr(node, "_saved_dim", None) or range(len(sizes))
        # A negative dimension reads back as an unsigned 64-bit number.
        return math.prod(sizes[each - (1 << 64) * (each >= len(sizes))] for each in dimensions), True
    if kind in ("Mul", "Div") and (constant := _constant_of(kind, node)) is not None:
        if is_a_mean and (constant != constant.flatten()[:1]).any():
            return 1.0, True
        if mean := float(constant.detach().mean(dtype=torch.float32)):
            return mean if kind == "Mul" else 1 / mean, True
    reduction = _REDUCTIONS.get(getattr(node, "_saved_reduction", None), "mean")
    if reduction != "mean" and not is_a_mean and (targets := _saved(node, "target")) is not None:
        count = int(targets.ge(0).sum()) if kind.startswith("NllLoss") else targets.numel()
        return count if reduction == "sum" else count / max(1, targets.numel()), False
    return 1.0, False


def _constant_of(kind: str, node: Any) -> Tensor | None:
    first, *others = (edge[0] is not None for edge in node.next_functions)
    if first and not any(others):
        return _saved(node, "other")
    return _saved(node, "self") if kind == "Mul" and not first else None


def _saved(node: Any, name: str) -> Tensor | None:
    """`None` for one that checkpointing or offloading has packed, since a read would set that to work."""
    if getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", None) is not None:
        return None
    value = getattr(node, f"_saved_{name}", None)
    return torch.tensor(value, device="cpu") if isinstance(value, int | float) else value


def _value_is_divided(loss: Tensor, outputs: Any, labels: Any, factors: Collection[int]) -> bool | None:
    if outputs is None or type(labels) is not Tensor or not labels.dim() or loss.numel() != 1:
        return None
    with torch.no_grad():
        for sums, counts in token_losses(outputs, labels):
            if sum(sums) > 0 and _is_one_over(ratio := float(loss) * sum(counts) / sum(sums), [1, *factors]):
                return not _is_one_over(ratio, [1])
    return None


def _is_one_over(value: float, divisors: Collection[int], tolerance: float = _TOLERANCE) -> bool:
    return any(math.isclose(abs(value) * divisor, 1, rel_tol=tolerance) for divisor in divisors)
