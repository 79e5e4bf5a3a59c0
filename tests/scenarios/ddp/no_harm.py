"""Programs that stock DDP runs rightly, and what the fix tells the user."""

import copy
import gc
import logging
import pickle
import sys
import weakref

import pytest
import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

import safe_modules
from safe_modules.ddp import allow_unused_parameters
from safe_modules.fixes._repro.ranks import random_tensor
from safe_modules.fixes.ddp.repro.torch import Detector, _train
from scenarios import fired, patched, recorded_collectives, stock
from scenarios.accidents import stop_the_watchers
from scenarios.ddp.patterns import Mean

ID = "torch.ddp-unused-parameters"


class Net(nn.Module):
    def __init__(self, norm=False):
        super().__init__()
        self.norm = norm
        self.body = nn.Sequential(nn.Linear(6, 50), nn.BatchNorm1d(50), nn.Tanh(), nn.Linear(50, 6))
        self.probe = nn.Linear(6, 1)

    def forward(self, x):
        features = self.body(x)
        features = features - Mean.apply(features.mean(0)) if self.norm else features
        return features, self.probe(features.detach())


def _ddp(device, net=None, **options):
    torch.manual_seed(0)
    return DistributedDataParallel((net or Net)().to(device), **{"bucket_cap_mb": 0.0005, **options})


def _batch(device, step):
    return random_tensor(4, 6, seed=10 * step + dist.get_rank(), device=device)


def _loss(outputs):
    return sum(output.sin().sum() for output in outputs)


def _plain(device):
    model = _ddp(device)
    for step in range(4):
        _loss(model(_batch(device, step))).backward()
        yield model


def _with_norm(device):
    model = _ddp(device, lambda: Net(norm=True), gradient_as_bucket_view=True)
    for step in range(4):
        _loss(model(_batch(device, step))).backward()
        yield model


def _gan(device):
    generator, critic = _ddp(device, broadcast_buffers=False), _ddp(device, broadcast_buffers=False)
    for step in range(4):
        critic.requires_grad_(step % 2 == 1)
        fake, guess = generator(_batch(device, step))
        _loss([*critic(fake), guess]).backward()
        yield nn.ModuleList([generator, critic])
        critic.requires_grad_(True)
        (_loss(critic(fake.detach())) - _loss(critic(_batch(device, step)))).backward()
        yield critic


def _gradient_penalty(device):
    model = _ddp(device)
    for step in range(4):
        outputs = model(x := _batch(device, step).requires_grad_())
        (slope,) = torch.autograd.grad(outputs[0].square().sum(), x, create_graph=True)
        _loss([*outputs, slope]).backward()
        yield model


def _validation_and_saliency(device):
    model = _ddp(device, broadcast_buffers=False)
    for step in range(4):
        _loss(model(_batch(device, step))).backward()
        model(_batch(device, step))
        torch.ones((), requires_grad=True).backward()
        _loss(model(_batch(device, step))).backward()
        if dist.get_rank() == 0:
            _loss(model.module(_batch(device, step))).backward()
        yield model


def _joined(device):
    model = _ddp(device)
    with model.join():
        for step in range(2 + dist.get_rank()):
            _loss(model(_batch(device, step))).backward()
            yield model


def _copied(device):
    model = _ddp(device)
    for step in range(4):
        model = copy.deepcopy(model) if step % 2 else pickle.loads(pickle.dumps(model))
        _loss(model(_batch(device, step))).backward()
        yield model


def _finding_unused(device):
    model = _ddp(device, find_unused_parameters=True)
    for step in range(3):
        model(_batch(device, step))[0].sin().sum().backward()
        yield model


def _straight_to_the_engine(device):
    model = _ddp(device)
    for step in range(3):
        loss = _loss(model(_batch(device, step)))
        torch.autograd.Variable._execution_engine.run_backward(
            (loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True
        )
        yield model


def _split(device):
    model = _ddp(device)
    for step in range(4):
        features, _ = outputs = model(_batch(device, step))
        features.sin().sum().backward()
        (outputs[1] if step % 2 else model.module.probe(features.detach())).sin().sum().backward()
        yield model


def _run(device, program):
    gradients = []
    with recorded_collectives() as names:
        for model in program(device):
            gradients.append([None if p.grad is None else p.grad.cpu().clone() for p in model.parameters()])
            model.zero_grad()
    return gradients, sorted(names), len(dist.distributed_c10d._world.pg_map), fired()


def _run_and_listen(device, program):
    messages = _listen()
    return _run(device, program), messages


def _listen():
    messages = []
    logging.getLogger("safe_modules").addFilter(lambda record: messages.append(record.getMessage()))
    return messages


def _steady_state(device, counts_keys=False):
    if counts_keys:
        stop_the_watchers()
    model = _ddp(device)
    store = dist.distributed_c10d._get_process_group_store(model.process_group)
    for step in range(12):  # Past the steps in which DDP itself takes timings.
        _loss(model(_batch(device, step))).backward()
    dist.barrier()
    keys, x, launched = store.num_keys(), _batch(device, 0), []
    model.module.body[0].weight.register_hook(
        lambda _: launched.append(model.process_group._get_sequence_number_for_group())
    )
    calls = []
    sys.setprofile(lambda frame, *_: calls.append(f"{frame.f_code.co_filename} {frame.f_code.co_name}"))
    with profile() as profiler:
        loss = _loss(model(x))
        before = model.process_group._get_sequence_number_for_group()
        loss.backward()
    sys.setprofile(None)
    assert any("ddp/_steps.py" in call for call in calls) == any(
        ".ddp-" in e.id and e.state == "active" for e in safe_modules.status()
    )
    assert not counts_keys or store.num_keys() == keys
    for name in ("unused.py _key", "_set_own_flag", "_runtime/ranks.py", "mark_ready"):
        assert not any(name in call for call in calls)
    return launched[0] - before, sum(
        event.name == "aten::item" or "Synchronize" in event.name for event in profiler.events()
    )


def _gradients_outside_the_buckets(device):
    """As the last one is about to arrive, in steps that are all deferred."""
    model, counts = _ddp(device, lambda: Net(norm=True), gradient_as_bucket_view=True, bucket_cap_mb=25), []

    def count(_):
        gradients = [each.grad for each in model.parameters() if each.grad is not None]
        counts.append((len(gradients), len({each.untyped_storage().data_ptr() for each in gradients})))

    model.module.body[0].weight.register_hook(count)
    for step in range(3):
        _loss(model(_batch(device, step))).backward()
        model.zero_grad()
    return counts


def _compiled_step(device):
    model, counter = _ddp(device, bucket_cap_mb=25), CompileCounter()

    @torch.compile(backend=counter)
    def step(x):
        _loss(model(x)).backward()

    for number in range(4):
        step(_batch(device, number))
    return [p.grad.tolist() for p in model.parameters()], counter.frame_count


def _reporting(device):
    messages, model = _listen(), _ddp(device, Detector)
    for has_objects in (True, False, False, True, False):
        model.zero_grad()
        model(_batch(device, 0), has_objects).backward()
        if dist.get_rank() == 0:  # Not part of the step, so it must not reopen it.
            model.module(_batch(device, 0), False).backward()
    dist.barrier()
    assert fired() == {ID: 3}
    assert len(messages) == 1
    assert "no gradient for denoising.weight." in messages[0]


def _shared_by_two_checkpoints(device):
    class Twice(nn.Linear):
        def forward(self, x):
            for _ in range(2):
                x = checkpoint(super().forward, x, use_reentrant=True)
            return x

    model = _ddp(device, lambda: Twice(6, 6))
    plain = copy.deepcopy(model.module)
    for _ in range(3):
        model(_batch(device, 0).requires_grad_()).sum().backward()
        for rank in range(2):
            (plain(random_tensor(4, 6, seed=rank, device=device).requires_grad_()).sum() / 2).backward()
        torch.testing.assert_close(model.module.weight.grad, plain.weight.grad)


def _copies_stay_tolerant(device, drop_in):
    model = allow_unused_parameters(_ddp(device, Detector)) if drop_in else _ddp(device, Detector)
    if not drop_in:
        safe_modules.patch_all()
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        for _ in range(3):
            each(_batch(device, 0), False).backward()
        assert each.module.denoising.weight.grad is None
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def _unused_inside_join(device):
    model = _ddp(device, Detector)
    with pytest.raises(RuntimeError, match=r"denoising\.weight.*join\(\)"), model.join():
        for _ in range(2):
            model(_batch(device, 0), False).backward()


def _split_on_one_rank_only(device):
    model = _ddp(device)
    features, guess = model(_batch(device, 0))
    if dist.get_rank() == 0:
        (features.sum() + guess.sum()).backward()
    else:
        features.sum().backward()
        with pytest.raises(RuntimeError, match=r"probe\.weight.*not on every rank"):
            guess.sum().backward()


HEALTHY = [
    _plain,
    _with_norm,
    _gan,
    _gradient_penalty,
    _validation_and_saliency,
    _joined,
    _copied,
    _finding_unused,
    _straight_to_the_engine,
]


class TestDdpNoHarm:
    @pytest.mark.parametrize("program", HEALTHY, ids=lambda program: program.__name__[1:])
    def test_same_bits_collectives_and_groups(self, device, program):
        for got, expected in zip(patched(_run, 3, device, program), stock(_run, 3, device, program), strict=True):
            torch.testing.assert_close(got[0], expected[0], rtol=0, atol=0)
            assert got[1:] == expected[1:]
            assert got[1]

    @pytest.mark.parametrize("counts_keys", [False, True])
    def test_a_step_overlaps_as_on_stock_with_no_store_call_or_sync(self, device, counts_keys):
        got = patched(_steady_state, 2, device, counts_keys)
        assert got == stock(_steady_state, 2, device)
        assert got[0][0] > 0

    def test_a_held_step_keeps_no_second_copy_of_bucket_views(self, device):
        assert patched(_gradients_outside_the_buckets, 2, device) == stock(_gradients_outside_the_buckets, 2, device)

    def test_a_compiled_step_makes_the_same_graphs(self, device):
        assert patched(_compiled_step, 2, device) == stock(_compiled_step, 2, device)

    def test_a_split_backward_equals_stock_and_is_not_reported(self, device):
        (gradients, _, _, interventions), messages = patched(_run_and_listen, 3, device, _split)[0]
        torch.testing.assert_close(gradients, stock(_run, 3, device, _split)[0][0])
        assert (interventions, messages) == ({}, [])

    def test_unused_parameters_are_named_once_and_counted(self, device):
        patched(_reporting, 2, device)

    def test_a_parameter_shared_by_two_reentrant_checkpoints(self, device):
        patched(_shared_by_two_checkpoints, 2, device)

    @pytest.mark.parametrize("drop_in", [False, True])
    def test_copies_stay_tolerant_and_models_are_freed(self, device, drop_in):
        stock(_copies_stay_tolerant, 2, device, drop_in)

    @pytest.mark.parametrize("program", [_unused_inside_join, _split_on_one_rank_only])
    def test_what_cannot_be_exact_is_named(self, device, program):
        patched(program, 2, device)

    def test_a_static_graph_that_starts_without_accumulating_keeps_its_bits(self, device):
        job = [[(True, True)], [(True, True)] * 3, [(True, True)] * 2], {"static_graph": True}
        assert torch.equal(*(launch(_train, 2, device, *job)[0] for launch in (patched, stock)))
