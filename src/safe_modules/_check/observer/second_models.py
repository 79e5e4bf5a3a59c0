"""Keeps a few calls of each sharded model that is not trained, such as a teacher or a moving average."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from safe_modules._check import copying
from safe_modules._check import records as r
from safe_modules._check.observer import models
from safe_modules._check.observer.capture import Capture
from safe_modules._check.observer.channel import Channel
from safe_modules._check.observer.clips import Looking
from safe_modules._check.tensors import LOW_PRECISION, drawn, random_states, tensors_in
from safe_modules._probes.models import unwrapped
from safe_modules._runtime.functions import untraced

_CALLS = 3
"""The first shows that the model can be replayed, the second follows a step, and the third follows several."""


class SecondModels:
    def __init__(self, channel: Channel, looking: Looking) -> None:
        self._channel, self._looking = channel, looking
        self._models, self._steps = models.Models(), WeakIdKeyDictionary()

    def before_call(self, module: nn.Module, args: Any, kwargs: Any, step: int) -> Callable[[Any], None] | None:
        if next(module.parameters(), None) is None:
            return None
        steps = self._steps.setdefault(module, [])
        if (
            len(steps) >= _CALLS
            or (steps and step <= steps[-1] * len(steps))
            or not (inputs := tensors_in((args, kwargs)))
        ):
            return None
        self._steps[module], device = [step] * _CALLS, inputs[0][1].device  # No more, unless this one is kept.
        device = next((each.device for _, each in inputs if each.device.type != "cpu"), device)
        is_cast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
        casts: list[Any] = [torch.get_autocast_dtype(device.type)] if is_cast else []
        recording, states = None, {}
        with self._looking():
            self._models.add(module)
            own = self._models.within(module, self._models.survey())
            if any(len(each.layout.team) > 1 for each in own.values()):
                capture = Capture(self._channel, tally=f"tally-{type(unwrapped(module)).__name__}", copies=_CALLS + 0.2)
                states = random_states(device)
                recording = capture.before_call(copying.Invocation(module, args, kwargs, device, states), own, set())
                casts += [dtype for each in own.values() for dtype in (each.compute_dtype, each.weights.dtype)]
        if recording is None:
            return None

        @untraced
        def finish(result: Any) -> None:
            with self._looking():
                capture.keep_outputs(recording, result)
                call = r.Call(type(unwrapped(module)).__name__, None, drawn(states, random_states(device)))
                call.recording = recording
                low = next((str(each).removeprefix("torch.") for each in casts if each in LOW_PRECISION), "")
                self._channel.write(r.SecondCall(call, step, low))
                self._steps[module] = [*steps, step]

        return finish
