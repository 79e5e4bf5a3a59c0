"""Follows a rank through its calls, backward passes and steps."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from safe_modules._check import copying
from safe_modules._check import records as r
from safe_modules._check.observer import calls, models
from safe_modules._check.observer.capture import Capture
from safe_modules._check.observer.channel import Channel
from safe_modules._check.observer.clips import Clips
from safe_modules._check.observer.ledger import Ledger, sample
from safe_modules._check.observer.models import Parameter, Slot
from safe_modules._check.observer.saves import Saves
from safe_modules._check.observer.second_models import SecondModels
from safe_modules._check.observer.steps import StepReader
from safe_modules._check.observer.updates import UpdateCapture, has_stepped
from safe_modules._check.tensors import digest, digest_of, drawn, local, random_states, tensors_in
from safe_modules._probes import fingerprints
from safe_modules._probes.models import ENGINE, is_a, unwrapped
from safe_modules._runtime import events
from safe_modules._runtime.functions import untraced, untraced_itself
from safe_modules.engine.site import wrap_for_good

_MOST_BACKWARDS_IN_A_STEP = 1024
_STEPS_WITH_CLIPS = 6
_MEAN = 1
"""Of torch's reductions."""


class Recorder:
    def __init__(self, channel: Channel, saves: Saves, seed: int | None) -> None:
        self._channel, self._saves, self._seed = channel, saves, seed
        self.models, self._ledger = models.Models(), Ledger()
        self.optimizers = WeakIdKeyDictionary()
        """All that exist. One that has stepped has its number, and how many backward passes there had been."""

        self.backward_count = self.evaluation_count = self.moment = 0
        self._call_count = self._update_count = self._backwards_at_last_update = 0
        self._step_counts: collections.Counter[int | None] = collections.Counter()
        self._layouts: dict[str, r.Layout] = {}
        self._capture: Capture | None = None
        self._may_capture = channel.orders.replay_bytes is not None
        self._epoch: r.Epoch | None = None
        self._samplers, self._sampler_numbers = WeakIdKeyDictionary(), itertools.count()
        self._last_weights: r.Digest | None = None
        self._is_in_backward = False
        self._steps: list[Any] = []
        """The optimizers, or the engine, whose steps are under way, the outermost first."""

        self._reader: StepReader | None = None
        self._backwards_at_entry = 0
        self._update_capture: UpdateCapture | None = None
        self._active: set[str] = set()
        self._device = torch.device("cpu")
        self._captured_a_step = self._step_has_arguments = False
        self._second_models = SecondModels(channel, functools.partial(self._looking, "second models"))
        self.clips = Clips(functools.partial(self._looking, "clips"), lambda: models.distinct(self._survey()))

    @property
    def step_count(self) -> int:
        return max(self._step_counts.values(), default=0)

    def install(self) -> None:
        self._call_site = wrap_for_good("torch.nn.modules.module", "Module.__call__", self._call, untraced_itself)
        wrap_for_good("torch.autograd", "backward", self._backward, untraced_itself)
        register_optimizer_step_pre_hook(self._hook(self.enter_step))
        register_optimizer_step_post_hook(self._hook(lambda optimizer: self.leave_step()))

    def _hook(self, action: Callable[[Any], None]) -> Callable[..., None]:
        @untraced
        def hook(optimizer: Any, args: Any, kwargs: Any) -> None:
            if not torch.compiler.is_compiling() and not self._channel.is_a_ranks_fork:
                self._step_has_arguments = any(each is not None for each in (*args[1:], *kwargs.values()))
                self._captured_a_step |= fingerprints.is_capturing()
                if not self._is_graphed():
                    action(optimizer)

        return hook

    def _is_graphed(self) -> bool:
        """To read a tensor would abort the capture."""
        if is_capturing := fingerprints.is_capturing():
            self._channel.note(r.GRAPHED)
        return is_capturing

    def graph_is_replayed(self) -> None:
        if self._captured_a_step:
            self._channel.wait(r.Parked(1 << 30), until=lambda orders: False)
        elif self.step_count and self.is_outermost():
            self.go_on_training()

    @contextlib.contextmanager
    def _looking(self, topic: str) -> Iterator[None]:
        with self._channel.containing(topic), fingerprints.looking(), _disable_current_modes():
            yield

    @contextlib.contextmanager
    def _capturing(self) -> Iterator[None]:
        """After one failure, no later step could be replayed either."""
        with self._looking("replay"):
            capture, self._capture = self._capture, None
            self._may_capture = False
            yield
            self._capture, self._may_capture = capture, True

    def _survey(self) -> dict[Slot, Parameter]:
        found = self.models.survey()
        layouts = {each.name: each.layout for each in found.values()}
        if changed := {name: layout for name, layout in layouts.items() if self._layouts.get(name) != layout}:
            self._layouts |= changed
            self._channel.write(r.Layouts(changed))
        return found

    @untraced
    def go_on_training(self) -> None:
        """Between steps is the one place where a rank owes its peers nothing."""
        self._channel.open()
        if self.backward_count - self._backwards_at_last_update > _MOST_BACKWARDS_IN_A_STEP:
            self._channel.wait(r.Parked(1 << 30), until=lambda orders: False)
        if self.step_count >= self._channel.orders.limit:
            self._saves.finish()
        self._channel.wait(r.Parked(self.step_count), until=lambda orders: self.step_count < orders.limit)
        if self.step_count >= r.REPLAYED_STEPS:
            self._capture = None
        elif self._capture is None and self._may_capture:
            self._capture = Capture(self._channel)
            with self._looking("updates"):
                if any(has_stepped(each) for each in list(self.optimizers) if isinstance(each, torch.optim.Optimizer)):
                    self._channel.note("optimizer with state")

    # Calls

    def _call(self, stock: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not self.is_outermost():
            return stock(module, *args, **kwargs)
        finish = self._before_call(module, args, kwargs)
        # Inner calls then cost nothing, and dynamo traces what it would without us.
        self._call_site.set_in_place(False)
        try:
            result = stock(module, *args, **kwargs)
        finally:
            self._call_site.set_in_place(True)
        if finish is not None:
            finish(result)
        return result

    @untraced
    def is_outermost(self) -> bool:
        return (
            nn.Module.__call__ is self._call_site.function
            and not (self._is_in_backward or self._channel.is_a_ranks_fork or torch._C._get_tracing_state())
            and threading.current_thread() is threading.main_thread()
            and torch._C._functorch.peek_interpreter_stack() is None
            and not self._is_graphed()
        )

    @untraced
    def _before_call(self, module: nn.Module, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
        if not torch.is_grad_enabled() and self.models.knows(module):
            self.evaluation_count, self._epoch = self.evaluation_count + 1, None
        trained = next((each for each in module.parameters() if each.requires_grad), None)
        if trained is None or not torch.is_grad_enabled():
            if self._channel.orders.replay_bytes is None or self.models.knows(module):
                return None
            return self._second_models.before_call(module, args, kwargs, self.step_count)
        if any(map(nn.parameter.is_lazy, module.parameters())):
            return None
        self.go_on_training()
        if self._epoch is not None:
            self._channel.write(self._epoch)
            self._epoch = None
        call, own, states = r.Call(type(unwrapped(module)).__name__, None, evaluations=self.evaluation_count), {}, {}
        inputs = [tensor for _, tensor in tensors_in((args, kwargs))]
        device = self._device = next((each.device for each in inputs if each.device.type != "cpu"), trained.device)
        with self._looking("calls"):
            self.models.add(module)
            own, states = self.models.within(module, self._survey()), random_states(device)
            calls.read_inputs(call, (args, kwargs))
            calls.read_model(call, module, models.distinct(own))
        if (capture := self._capture) is not None:
            with self._capturing():
                invocation = copying.Invocation(module, args, kwargs, device, states)
                call.recording = capture.before_call(invocation, own, self.models.ignored_by_fsdp(module))
        first_node = torch.autograd._get_sequence_nr()

        @untraced
        def finish(result: Any) -> None:
            nodes = range(first_node, torch.autograd._get_sequence_nr())
            with self._looking("calls"):
                call.random_state = drawn(states, random_states(device))
                calls.read_output(call, inputs, result, models.distinct(own))
            if capture is not None and call.recording is not None:
                with self._capturing():
                    capture.after_call(call.recording, self._call_count, nodes, result)
            self._call_count += 1
            self._channel.write(call)

        return finish

    def sampler_begins(self, sampler: Any) -> None:
        number = self._samplers.setdefault(sampler, next(self._sampler_numbers))  # A freed one's id() may come again.
        epoch = r.Epoch(number, sampler.seed, sampler.epoch, sampler.num_replicas, sampler.rank)
        self._epoch = epoch if sampler.shuffle else None

    def hooked(self, tensor: Tensor, hook: Callable[..., Any]) -> None:
        """One that is put on inside a call is put on in the replay too."""
        if not torch.compiler.is_compiling() and self._capture is not None and self.is_outermost():
            with self._looking("replay"):
                if not tensor.is_leaf and not copying.is_a_parallel_librarys(hook):
                    self._capture.doubt = "the script has a gradient hook on an activation"

    # Backward passes

    def _backward(
        self, stock: Callable[..., None], /, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if torch.compiler.is_compiling() or not self.is_outermost():
            return stock(tensors, grad_tensors, *args, **kwargs)
        with contextlib.ExitStack() as stack:
            finish = self._before_backward(stack, tensors, grad_tensors, kwargs.get("inputs"))
            stock(tensors, grad_tensors, *args, **kwargs)
        finish()

    @untraced
    def _before_backward(
        self, stack: contextlib.ExitStack, roots: Any, gradients: Any, inputs: Any
    ) -> Callable[[], None]:
        roots = list(roots) if isinstance(roots, list | tuple) else [roots]
        gradients = list(gradients) if isinstance(gradients, list | tuple) else [gradients] * len(roots)
        states: dict[str, bytes] = {}
        record, parameters, tap = r.Backward(events.users_line(), None, None, 0, self.moment), [], None
        with self._looking("steps"):
            record.callers = digest_of((frame.f_code.co_name, line) for frame, line in traceback.walk_stack(None))
            parameters = models.distinct(self._survey())
            trained = [each for each in parameters if each.holder.requires_grad]
            record.weights = digest_of(digest(sample(each.weights)) for each in trained)
            self._notice_a_step_by_hand(record.weights, parameters)
        self.go_on_training()
        holders = _followed(parameters)
        with self._looking("steps"):
            self._ledger.before_backward(holders, self.backward_count)
            if len(roots) == 1 and isinstance(roots[0], Tensor) and roots[0].numel() == 1:
                record.loss, record.divisors = float(local(roots[0]).real), _divisors(roots[0].grad_fn)
        if (capture := self._capture) is not None:
            capture.doubt = capture.doubt or ("backward is given `inputs`" if inputs else "")
            with self._capturing():
                states = random_states(self._device)
                tap = stack.enter_context(capture.listening(roots, gradients, parameters))
        self._is_in_backward = True
        stack.callback(setattr, self, "_is_in_backward", False)

        @untraced
        def finish() -> None:
            with self._looking("steps"):
                self._ledger.after_backward(holders)
            if capture is not None and tap is not None:
                with self._capturing():
                    record.draws = drawn(states, random_states(self._device)) is not None
                    capture.after_backward(record, tap, parameters)
            self.backward_count += 1
            self._channel.write(record)

        return finish

    @contextlib.contextmanager
    def backward_of_a_library(self) -> Iterator[None]:
        """What a pipeline's schedule does to the gradients, between and after its passes, is not the script's edit."""
        self.go_on_training()
        yield
        with self._looking("steps"):
            self._ledger.after_backward(_followed(models.distinct(self._survey())))

    def follows_clips(self) -> bool:
        return self.step_count < _STEPS_WITH_CLIPS and not torch.compiler.is_compiling() and self.is_outermost()

    def _notice_a_step_by_hand(self, weights: r.Digest, parameters: list[Parameter]) -> None:
        """Or one that we cannot see: compiled, or taken during the backward pass."""
        has_changed, self._last_weights = self._last_weights not in (None, weights), weights
        if has_changed and self._step_counts.keys() <= {None} and not self._steps:
            update = self._new_update(None, parameters)
            update.before = update.after = digest_of(update.weights.values())
            self._record(update)

    # Steps

    @untraced
    def enter_step(self, stepper: Any) -> None:
        self._steps.append(stepper)
        if self._is_in_backward:
            return
        with self._looking("steps"):
            if len(self._steps) == 1:
                self._reader, self._backwards_at_entry = None, self.backward_count
                parameters = models.distinct(self._survey())
                update = self._new_update(0, parameters)
                self._reader = StepReader(update, stepper, parameters, self._capture is not None, self._active)
                store = self._capture and self._capture.store
                self._update_capture = UpdateCapture(store, parameters, self._reader.engine) if store else None
            if self._reader is not None and isinstance(stepper, torch.optim.Optimizer):
                self._reader.before(stepper, self._ledger)
                if len(self._steps) == 1 + bool(self._reader.engine):
                    self._keep_for_the_update(UpdateCapture.before, stepper, self._step_has_arguments)
                elif stepper is not self._steps[-2]:
                    self._keep_for_the_update(UpdateCapture.note_an_inner, stepper)

    def _keep_for_the_update(self, action: Callable[..., None], *args: Any) -> None:
        """After a failure, nothing is kept of this step."""
        capture, self._update_capture = self._update_capture, None
        with self._looking("updates"):
            if capture is not None:
                action(capture, *args)
                self._update_capture = capture

    @untraced
    def leave_step(self) -> None:
        stepper, reader = self._steps.pop(), self._reader
        if self._is_in_backward:
            return
        if reader and isinstance(stepper, torch.optim.Optimizer) and len(self._steps) == bool(reader.engine):
            with self._looking("steps"):
                reader.after(stepper)
            self._keep_for_the_update(UpdateCapture.after, stepper)
        if self._steps:
            return
        self._reader, self.moment = None, self.moment + 1
        number, backwards = self.optimizers.get(stepper) or (len(self._step_counts.keys() - {None}), 0)
        is_real = self.backward_count > backwards
        with self._looking("steps"):
            if reader is not None:
                self._close(reader, stepper)
                # Loading a checkpoint may take a step on zeros, to make the state, and ZeRO may skip one.
                has_an_effect = (is_real and any(reader.update.rates)) or reader.update.has_gradient
                is_real = bool(reader.holders) and has_an_effect
        if is_real:
            self.optimizers[stepper] = number, self.backward_count
            update = r.Update(None, events.users_line(), {}) if reader is None else reader.update
            update.optimizer, update.clips = number, self.clips.take()
            update.recording = self._update_capture.recording if self._update_capture else None
            self._active |= update.active
            self._record(update)

    def _close(self, reader: StepReader, stepper: Any) -> None:
        if self.backward_count > self._backwards_at_entry:
            reader.read_gradients_again(self._ledger)
            self._keep_for_the_update(UpdateCapture.read_gradients, stepper, "a closure made its gradient")
        reader.finish(stepper, [each for each in list(self.optimizers) if isinstance(each, torch.optim.Optimizer)])
        if reader.engine is None:
            self._ledger.after_step(reader.holders.values(), self.backward_count)

    def _new_update(self, optimizer: int | None, parameters: list[Parameter]) -> r.Update:
        is_first = self._step_counts.keys() <= {None}
        weights = {each.name: digest(each.weights) for each in parameters if is_first or each.holder.requires_grad}
        update = r.Update(optimizer, events.users_line(), weights, is_seeded=torch.initial_seed() != self._seed)
        for each in parameters:
            values = fingerprints.plain_values(each.weights) if each.name in weights else None
            update.not_finite += [each.name] * (values is not None and bool(fingerprints.largest(values).isnan()))
        return update

    def _record(self, update: r.Update) -> None:
        if update.optimizer is not None and self._step_counts.pop(None, 0):
            self._update_count = 0
        self._step_counts[update.optimizer] += 1
        if torch.backends.cudnn.benchmark and torch.cuda.is_initialized():
            self._channel.note("cudnn.benchmark")
        self._update_count, self._backwards_at_last_update = self._update_count + 1, self.backward_count
        self._channel.open()
        self._channel.write(update)
        self._saves.after_update(self._update_count)


def _followed(parameters: list[Parameter]) -> list[Tensor]:
    """DeepSpeed keeps the gradients elsewhere, and clears them itself."""
    outside_engines = (each for each in parameters if not is_a(each.wrapper, ENGINE))
    return list({id(each.holder): each.holder for each in outside_engines if each.holder.requires_grad}.values())


def _divisors(node: Any) -> tuple[float, ...] | None:
    found: tuple[float, ...] = ()
    while node is not None and node.name() == "DivBackward0" and node.next_functions[1][0] is None:
        found, node = (*found, float(node._saved_other)), node.next_functions[0][0]
    is_a_mean = node is not None and (
        node.name() == "MeanBackward0" or getattr(node, "_saved_reduction", None) == _MEAN
    )
    return tuple(each for each in found if each != 1) if is_a_mean else None
