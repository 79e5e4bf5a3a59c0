"""DDP where our assumptions fail: other threads, callbacks, restarts, other back ends, and a rank without the fix."""

import gc
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import Variable
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

import safe_modules
from safe_modules._runtime.ranks import Ranks
from safe_modules.ddp._globally_unused import unused_count_of
from safe_modules.ddp._overlap import Overlap
from safe_modules.fixes._repro import Warnings
from scenarios import patched, stock
from scenarios.accidents import keys_in_the_store, lose_the_store, restart, stop_the_watchers
from scenarios.ddp.patterns import Mean

queue = Variable._execution_engine.queue_callback


class Pair(nn.Module):
    """The gradient of each weight that it uses is the rank plus one."""

    def __init__(self):
        super().__init__()
        self.always, self.sometimes = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))

    def forward(self, x, uses_both=True):
        return (self.always * x + (self.sometimes * x if uses_both else 0)).sum()


def _build(device):
    return DistributedDataParallel(Pair().to(device)), torch.full((1,), dist.get_rank() + 1.0, device=device)


def _gradients(model):
    return [None if p.grad is None else p.grad.item() for p in model.parameters()]


def _step(model, x, uses_both):
    model.zero_grad()
    model(x, uses_both).backward()
    return _gradients(model)


def _seen_in_callbacks(device, skipping_ranks):
    (model, x), seen = _build(device), []

    def look():
        seen.append(_gradients(model))

    for _ in range(3):
        model.zero_grad()
        loss = model(x, dist.get_rank() not in skipping_ranks)
        loss.register_hook(lambda _: queue(lambda: queue(look)))
        loss.backward()
    return seen


def _finished_in_a_callback(device):
    (model, x), seen = _build(device), []
    for _ in range(3):
        model.zero_grad()
        loss, rest = model(x, False), (model.module.sometimes * x).sum()
        handle = model.module.always.register_hook(lambda _, rest=rest: queue(rest.backward))
        loss.backward()
        handle.remove()
        seen.append(_gradients(model))
    return seen


def _split_under_a_summing_hook(device):
    def add_up(_, bucket):
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])

    (model, x), seen = _build(device), []
    model.register_comm_hook(None, add_up)
    for _ in range(3):
        model.zero_grad()
        model(x, False).backward()
        (model.module.sometimes * x).sum().backward()
        seen.append(_gradients(model))
    return seen


def _pickled_after_a_held_step(device):
    model, x = _build(device)
    _step(model, x, True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.utils.hooks.warn_if_has_hooks(model.module.always)


def _stray_forwards(device, stray):
    """Rank 0 alone calls one of two modules once more, as for a sample in its log."""
    (encoder, x), (decoder, _), seen = _build(device), _build(device), []
    for _ in range(4):
        encoder.zero_grad(), decoder.zero_grad()
        loss = encoder(x) + 10 * decoder(x)
        if stray == "encoder" and dist.get_rank() == 0:
            encoder(x)
        loss.backward()
        seen.append(_gradients(encoder) + _gradients(decoder))
        if stray == "decoder" and dist.get_rank() == 0 and len(seen) > 1:  # DDP's own second forward is a collective.
            decoder(x)
    return seen


def _recomputed(device, reentrant):
    model, x = _build(device)
    for _ in range(3):
        model.zero_grad()
        checkpoint(lambda x: model(x, False).square(), x.requires_grad_(), use_reentrant=reentrant).backward()
    return _gradients(model)


def _after_a_restart(device):
    """The first attempt dies with one rank counted for its third reduction, and with the flag of rank 1 set."""
    model, x = _build(device)
    for _ in range(2):
        _step(model, x, False)
    if dist.get_rank() == 0:
        unused_count_of(Ranks.of()).before_reduction(has_unused=True)
    restart()
    model, x = _build(device)
    return [_step(model, x, dist.get_rank() == 1) for _ in range(3)] + [_step(model, x, False)]


def _keys_left(device):
    stop_the_watchers()
    model, x = _build(device)
    counts = []
    for _ in range(2):
        for uses_both in (False, dist.get_rank() == 1, False):
            _step(model, x, uses_both)
        counts.append(keys_in_the_store())
    return counts


def _without_a_store(device):
    lose_the_store()
    model, x = _build(device)
    healthy = [_step(model, x, True) for _ in range(2)]
    with pytest.raises(RuntimeError, match="find_unused_parameters=True"):
        for _ in range(2):
            _step(model, x, False)
    return healthy


def _dry_run(device):
    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=64)
    model, x = _build("cpu")
    return model(x).item()  # Stock's backward fails on this back end.


class _Normed(Pair):
    def forward(self, x, uses_both):
        return Mean.apply(self.always * x).sum() + ((self.sometimes * x).sum() if uses_both else 0)


def _uncounted_collectives(device):
    Overlap._counted_by_backends = lambda _: None  # What it finds on a vendor's back end.
    model = DistributedDataParallel(_Normed().to(device), bucket_cap_mb=1e-6)
    x = torch.full((1,), dist.get_rank() + 1.0, device=device)
    return [_step(model, x, uses_both) for uses_both in (True, True, True, dist.get_rank() == 1)]


def _one_rank_unpatched(device):
    log = Warnings()
    if dist.get_rank() == 1:
        safe_modules.patch_all()
    model = DistributedDataParallel(_Normed().to(device), bucket_cap_mb=1e-6)
    x = torch.full((1,), dist.get_rank() + 1.0, device=device)
    return [_step(model, x, True) for _ in range(3)], "not on in rank 0" in log.text


def _dropped_with_a_cycle(device):
    model, x = _build(device)
    model.module.holder = [model]
    _step(model, x, False)
    reference = weakref.ref(model.module.always)
    del model
    gc.collect()
    return reference() is None


class TestDdpCircumstances:
    @pytest.mark.parametrize(("skipping", "expected"), [((), 1.5), ((0,), 1.0), ((0, 1), None)])
    def test_a_late_callback_sees_the_averaged_gradients(self, device, skipping, expected):
        assert patched(_seen_in_callbacks, 2, device, skipping) == [[[1.5, expected]] * 3] * 2

    def test_a_callback_may_run_the_rest_of_backward(self, device):
        assert patched(_finished_in_a_callback, 2, device) == [[[1.5, 1.5]] * 3] * 2

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_a_forward_that_backward_recomputes(self, device, reentrant):
        assert patched(_recomputed, 2, device, reentrant) == [[5.0, None]] * 2

    def test_what_an_earlier_attempt_left_in_the_store_is_not_read(self, device):
        assert patched(_after_a_restart, 2, device) == [[[1.5, 1.0]] * 3 + [[1.5, None]]] * 2

    def test_a_split_backward_under_a_hook_that_sums(self, device):
        assert patched(_split_under_a_summing_hook, 2, device) == [[[3, 3]] * 3] * 2

    def test_our_hooks_do_not_warn_when_a_parameter_is_sent_to_another_process(self, device):
        patched(_pickled_after_a_held_step, 1, device)

    @pytest.mark.parametrize("stray", ["encoder", "decoder"])
    def test_a_forward_on_one_rank_does_not_change_the_order_of_two_modules(self, device, stray):
        assert patched(_stray_forwards, 2, device, stray) == [[[1.5, 1.5, 15, 15]] * 4] * 2

    def test_short_steps_leave_no_keys_behind(self, device):
        first, second = patched(_keys_left, 2, device)[0]
        assert first == second

    def test_with_no_store_it_is_left_to_stock(self, device):
        assert patched(_without_a_store, 2, device) == [[[1.5, 1.5]] * 2] * 2

    def test_the_fake_back_end(self, device):
        assert patched(_dry_run, 1, device) == [2]

    def test_a_back_end_that_does_not_count_its_collectives(self, device):
        assert patched(_uncounted_collectives, 2, device) == [[[1.5, 1.5]] * 3 + [[1.5, 1.0]]] * 2

    def test_a_rank_without_the_fix_turns_it_off_for_all(self, device):
        assert stock(_one_rank_unpatched, 2, device) == [([[1.5, 1.5]] * 3, is_told) for is_told in (False, True)]

    def test_a_model_that_refers_to_its_wrapper_is_freed(self, device):
        assert patched(_dropped_with_a_cycle, 2, device) == [True, True]
