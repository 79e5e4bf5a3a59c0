"""One call, forward and backward, at each precision."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from safe_modules._check import copying
from safe_modules._check import records as r
from safe_modules._check.replay.plan import Outcome, Pass, Task, UpdateOutcome, UpdateTask
from safe_modules._check.replay.updates import UpdateReplayer
from safe_modules._check.tensors import (
    LOW_PRECISION,
    Store,
    drawn,
    random_states,
    set_random_states,
    sketch,
    tensors_in,
)
from safe_modules._runtime import events


class Replayer:
    def __init__(self, folder: Path) -> None:
        self._store = Store(folder)
        self._sums: dict[tuple[int, str], Tensor] = {}
        self._asked_for_ranks = False
        dist.is_initialized = self._listening(dist.is_initialized)

    def _listening(self, question: Callable[[], bool]) -> Callable[[], bool]:
        """A model that communicates only if there is a group does less here, and says nothing."""

        def ask() -> bool:
            self._asked_for_ranks |= events.is_users(sys._getframe(1).f_code.co_filename)
            return question()

        return ask

    def replay(self, task: Task | UpdateTask) -> Outcome | UpdateOutcome:
        """The updates come last, since they may take the calls' gradients."""
        try:
            if isinstance(task, UpdateTask):
                return UpdateReplayer(self._store, task, self._sums).replay()
            return self._replay_call(task)
        except Exception as error:
            reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:160]}"
            if isinstance(task, UpdateTask):
                return UpdateOutcome(f"the optimizer does not run in one process: {reason}")
            return Outcome(reason)

    def _replay_call(self, task: Task) -> Outcome:
        self._asked_for_ranks, outcome = False, Outcome()
        try:
            outcome.passes.append(self._pass(task, is_precise=True))
        except Exception:
            if not task.low_precision:
                raise
            outcome.lacks_float32 = True
        if task.has_two_passes:
            outcome.passes += [self._pass(task, is_precise=False)] * (1 + outcome.lacks_float32)
        outcome.asks_for_ranks = self._asked_for_ranks
        with contextlib.suppress(Exception):  # The model may insist on its count.
            outcome.share_of_the_mean = self._share_of_the_mean(task) if task.has_count else 1.0
        return outcome

    def _load(self, task: Task, low: torch.dtype | None) -> tuple[copying.Invocation, dict[str, Tensor]]:
        stored = dict(task.weights)
        parameters: dict[str, Tensor] = {}

        def precise(values: Tensor) -> Tensor:
            return values.float() if low is None and values.dtype in LOW_PRECISION else values

        def parameter(name: str, requires_grad: bool, device: str) -> Tensor:
            values = precise(self._store.whole(stored[name])).to(device)
            if low is not None and task.casts and values.is_floating_point():
                values = values.to(low)
            parameters[name] = nn.Parameter(values, requires_grad)
            return parameters[name]

        def tensor(key: str, device: str, requires_grad: bool) -> Tensor | None:
            # Not a leaf, so that the model may change it in place as it did in the job.
            return precise(self._store.get(key)).to(device).requires_grad_(requires_grad).clone() if key else None

        return copying.loads(self._store.get_bytes(task.key), tensor, parameter), parameters

    def _pass(self, task: Task, is_precise: bool) -> Pass:
        low = getattr(torch, task.low_precision) if task.low_precision and not is_precise else None
        call, parameters = self._load(task, low)
        if call.device.type != "cpu":
            torch.get_device_module(call.device).set_device(call.device)
        torch.backends.cudnn.allow_tf32 = rounds = task.rounds_products and not is_precise
        torch.set_float32_matmul_precision("high" if rounds else "highest")
        inputs = call.args, call.kwargs
        if low is not None and task.casts:
            inputs = tree_map_only(Tensor, lambda each: each.to(low) if each.is_floating_point() else each, inputs)
        is_all_low = all(each.dtype == low for each in parameters.values() if each.is_floating_point())
        set_random_states(call.random_states, call.device)
        before = random_states(call.device)
        with (
            torch.autocast(call.device.type, low, enabled=low is not None and not is_all_low),
            torch.set_grad_enabled(bool(task.output_gradients)),
        ):
            result = call.model(*inputs[0], **inputs[1])
        found = Pass({}, [], drawn(before, random_states(call.device)))
        outputs = [tensor for _, tensor in tensors_in(result)]
        for position, output in enumerate(outputs):
            found.outputs[position] = tuple(output.shape), sketch(output.detach(), tuple(output.shape))
        for name, parameter in parameters.items():
            if parameter.requires_grad:
                hook = functools.partial(self._take_the_gradient, task, found, name, is_precise)
                parameter.register_post_accumulate_grad_hook(hook)
        for remaining, sent in zip(reversed(range(len(task.output_gradients))), task.output_gradients, strict=True):
            found.gradients.append({})
            gradients = [self._store.get(key).to(outputs[position]).detach() for position, key in sent]
            torch.autograd.backward([outputs[position] for position, _ in sent], gradients, retain_graph=remaining > 0)
        return found

    def _take_the_gradient(self, task: Task, found: Pass, name: str, is_precise: bool, parameter: Tensor) -> None:
        """It is freed, so that one is in memory at a time. A checkpoint may add to it again."""
        assert parameter.grad is not None
        gradient, parameter.grad = parameter.grad.to_dense(), None
        place, names, weight = task.summed[len(found.gradients) - 1]
        if name in names and is_precise != task.has_two_passes:
            self._sums[place, name] = weight * gradient.float().cpu() + self._sums.get((place, name), 0)
        new, earlier = sketch(gradient, tuple(parameter.shape)), found.gradients[-1].get(name, r.NOTHING)
        found.gradients[-1][name] = tuple(map(sum, zip(new, earlier, strict=True)))

    def _share_of_the_mean(self, task: Task) -> float:
        call, _ = self._load(task, None)
        losses = []
        for kwargs in (call.kwargs, {key: value for key, value in call.kwargs.items() if key != r.COUNT}):
            set_random_states(call.random_states, call.device)
            with torch.no_grad():
                losses.append(float(dict(tensors_in(call.model(*call.args, **kwargs)))["loss"]))
        return losses[0] / losses[1]
