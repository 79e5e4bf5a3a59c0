"""Finds out whether the loss of a model that ignores `num_items_in_batch` is a plain mean, which Trainer gets wrong.

The script may divide it by Trainer's factor, and a sum over the batch is right as it is. In training, the last nodes of
the loss's graph show both. An evaluation has no graph, and a compiled one hides its nodes, so there the loss is held
against the logits' cross-entropy. A callback that divides the gradients shows in their norm.
"""

from __future__ import annotations

import contextlib
import math
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from safe_modules._runtime.functions import home_of, layers
from safe_modules.fixes.training._eval_loss import token_losses

Form = Literal["in doubt", "sum", "mean"]
"""A tie goes to the earlier."""

_VOTERS = 16
_MOST_NODES = 200
_LIBRARIES = {"accelerate", "peft", "safe_modules", "torch", "transformers"}
_TOLERANCE = 0.01  # A factor may be held in bfloat16.

# Nodes that hand the gradient on unscaled. Those of the second kind wrap many tensors, and pair inputs with outputs.
_TRANSPARENT = {
    *("Add", "Sub", "Neg", "Mean", "ToCopy", "Clone", "NanToNum", "Clamp", "ClampMin", "ClampMax", "Stack", "Cat"),
    *("Alias", "View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Select", "Slice", "Index", "AsStrided"),
}
_WRAPPERS = {"_DDPSink", "BackwardHookFunction", "PreBackwardFunctionForModule"}
_REDUCTIONS: dict[int | None, str] = {0: "none", 1: "mean", 2: "sum"}


class OwnScaling:
    """The micro-batches of one Trainer vote, since a divisor that depends on the data may equal a factor by chance."""

    def __init__(self, model: Any) -> None:
        self._librarys_form = _librarys_form(model)
        self._votes: list[Form] = []
        self._evaluations_form: Form = "mean"
        self._callback_divides: bool | None = None
        self._step: tuple[float, Collection[int]] | None = None

    def form_of(self, loss: Tensor, outputs: Any, labels: Any, factors: Collection[int], ranks: int) -> Form:
        """`loss` is the model's, as Trainer has multiplied it by `ranks`."""
        is_training = torch.is_grad_enabled()
        if is_training and self._callback_divides:
            return "in doubt"
        if self._librarys_form:
            return self._librarys_form
        if not self._votes or (is_training and len(self._votes) < _VOTERS):
            is_batch = isinstance(labels, Tensor) and labels.dim()
            counts = (len(labels), labels.numel(), int(labels.ne(-100).sum())) if is_batch else ()
            vote = _form_of_graph(loss, ranks, factors, counts)
            self._votes.append(vote or _form_of_value(loss.detach() / ranks, outputs, labels, factors))
        form = max(get_args(Form), key=self._votes.count)
        if not is_training and self._evaluations_form == "mean":
            self._evaluations_form = form  # They are compared with each other, so once left alone they stay so.
        return form if is_training else self._evaluations_form

    def gradient_is_divided(self, factor: float, factors: Collection[int]) -> None:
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


def _librarys_form(model: Any) -> Form | None:
    """transformers' heads never make up for the factor, though some halve a sum of two losses. `None` for any other."""
    while (inner := model._modules.get("_fsdp_wrapped_module", model._modules.get("_orig_mod"))) is not None:
        model = inner
    layers = [model]
    while type(layers[-1]).__module__.startswith("peft."):
        children = layers[-1]._modules
        if (inner := children.get("base_model", children.get("model"))) is None:
            return None
        layers.append(inner)
    functions = [vars(layers[-1]).get("_loss_function"), getattr(type(layers[-1]), "loss_function", None)]
    for layer in layers:
        functions += [type(layer).__call__, layer.forward, *layer._forward_hooks.values()]
    if not all(map(_is_librarys, functions)):
        return None
    settings = getattr(getattr(layers[-1], "config", None), "__dict__", {})
    # The config of a speech model has CTC's setting under any head.
    reduction = settings.get("ctc_loss_reduction" if "CTC" in type(layers[-1]).__name__ else "loss_reduction")
    return "sum" if reduction == "sum" else "mean"


def _is_librarys(function: Any) -> bool:
    """With all that it wraps."""
    return all(home_of(each).partition(".")[0] in _LIBRARIES for each in layers(function))


def _norm_of(gradients: list[Tensor]) -> float:
    """Of this rank's shards. Taking it whole would be a collective."""
    shards = (each.to_local() if hasattr(each, "to_local") else each for each in gradients if not each.is_sparse)
    norms = [torch.linalg.vector_norm(each, dtype=torch.promote_types(each.dtype, torch.float32)) for each in shards]
    return math.hypot(*map(float, norms))


def _form_of_graph(loss: Tensor, ranks: int, factors: Collection[int], counts: Sequence[int]) -> Form | None:
    """Follows each term of the loss down to where it is no longer a weighted sum. `None` if the graph does not say.

    `counts` are the examples, the labels, and those that are not ignored. A sum over the batch is a mean if it is
    divided by one of these, or by its own number of elements.
    """
    if loss.grad_fn is None:
        return None
    forms: set[Form | None] = set()
    weights: dict[str, float] = {}
    paths = deque([(loss.grad_fn, loss.output_nr, _Term(1 / ranks))])
    for _ in range(_MOST_NODES):
        if not paths:
            break
        node, output, above = paths.popleft()
        kind = type(node).__name__.rsplit("Backward", 1)[0]
        step, goes_on = _weight_of(kind, node, is_a_mean=_is_one_over(above.weight, [1]))
        term = above.through(kind, step, factors, _reduction_of(kind, node, counts))
        if kind == "Mul" and step > 1 and step in counts and not _is_one_over(term.weight, [1]):
            return "in doubt"  # It makes a sum of a mean again.
        if goes_on:
            edges = node.next_functions[output : output + 1] if kind in _WRAPPERS else node.next_functions
            paths += [(below, number, term) for below, number in edges if below is not None]
        else:
            forms.add(term.form(counts))
            weights[kind] = weights.get(kind, 0) + term.weight
    # The examples' own losses make a sum when a loop adds them up.
    batch = counts[0] if counts else 1
    is_looped = batch > 1 and "mean" in forms and any(_is_one_over(each / batch, [1]) for each in weights.values())
    if is_looped or "in doubt" in forms or {"sum", "mean"} <= forms:
        return "in doubt"
    return None if None in forms else "sum" if "sum" in forms else "mean"


class _Term(NamedTuple):
    """What lies between the loss and one node."""

    weight: float
    """Relative to a plain mean. A sum that is divided by its count thus comes out at one."""
    has_met_a_factor: bool = False
    is_averaged: bool = False
    is_summed: bool = False
    divisions: tuple[tuple[float, float], ...] = ()
    """What each has multiplied by, and the weight above it."""

    def through(self, kind: str, step: float, factors: Collection[int], reduction: str | None) -> _Term:
        weight = self.weight * step
        divides = not self.is_summed and (kind == "Div" or (kind == "Mul" and abs(step) < 1))
        return _Term(
            weight,
            self.has_met_a_factor or _is_one_over(step, factors) or _is_one_over(weight, factors),
            self.is_averaged or reduction == "mean",
            self.is_summed or reduction == "sum",
            self.divisions + ((step, self.weight),) * divides,
        )

    def form(self, counts: Collection[int]) -> Form | None:
        if self.has_met_a_factor and not _is_one_over(self.weight, [1]):
            return "in doubt"
        if not self.is_summed:
            return "mean" if self.is_averaged else None  # A compiled graph or a fused kernel may hide either.
        if any(_is_one_over(step, counts) or _is_one_over(self.weight / above, [1]) for step, above in self.divisions):
            return "mean"
        return "in doubt" if self.divisions else "sum"


def _reduction_of(kind: str, node: Any, counts: Collection[int]) -> str | None:
    """A sum counts only if it is over the batch."""
    if kind != "Sum":
        return "mean" if kind == "Mean" else _REDUCTIONS.get(getattr(node, "_saved_reduction", None))
    is_over_the_batch = 0 in _summed_dimensions(node) and (math.prod(node._saved_self_sym_sizes) > 1 or 1 in counts)
    return "sum" if is_over_the_batch else None


def _summed_dimensions(node: Any) -> Collection[int]:
    count = len(node._saved_self_sym_sizes)
    # A negative dimension reads back as an unsigned 64-bit number.
    signed = (each - (1 << 64) * (each >= count) for each in getattr(node, "_saved_dim", None) or range(count))
    return {each % count for each in signed} if count else ()


def _weight_of(kind: str, node: Any, is_a_mean: bool) -> tuple[float, bool]:
    """What the node multiplies a mean by, and whether the weighted sum goes on below it.

    A mask, or ignored labels, lower the count of a sum. They count for nothing in what `is_a_mean` already.
    """
    if kind in _TRANSPARENT or kind in _WRAPPERS:
        return 1.0, True
    if kind == "Sum":
        return math.prod(node._saved_self_sym_sizes[each] for each in _summed_dimensions(node)), True
    if kind in ("Where", "MaskedFill"):
        mask = None if is_a_mean else _saved(node, "condition" if kind == "Where" else "mask")
        if mask is None or not 0 < (share := float(mask.float().mean())) < 1:
            return 1.0, True
        return share if kind == "Where" and node.next_functions[0][0] is not None else 1 - share, True
    if kind in ("Mul", "Div") and (constant := _constant_of(kind, node)) is not None:
        if constant.layout != torch.strided or not constant.numel():
            return 1.0, False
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


def _form_of_value(loss: Tensor, outputs: Any, labels: Any, factors: Collection[int]) -> Form:
    if outputs is None or type(labels) is not Tensor or not labels.dim() or loss.numel() != 1:
        return "in doubt"
    with torch.no_grad():
        for sums, counts in token_losses(outputs, labels):
            if sum(sums) > 0 and _is_one_over(ratio := float(loss) * sum(counts) / sum(sums), [1, *factors]):
                return "mean" if _is_one_over(ratio, [1]) else "in doubt"
    return "in doubt"


def _is_one_over(value: float, divisors: Collection[int], tolerance: float = _TOLERANCE) -> bool:
    return any(math.isclose(abs(value) * divisor, 1, rel_tol=tolerance) for divisor in divisors)
