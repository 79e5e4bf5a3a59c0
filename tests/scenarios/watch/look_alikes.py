"""Right jobs in which ranks wait, replicas part or values overflow. Nothing may be said of them."""

import collections
import contextlib
import copy
import datetime
import gc
import importlib
import inspect
import io
import math
import os
import pdb
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.checkpoint import checkpoint

from safe_modules.fixes._repro.ranks import random_tensor
from safe_modules.fixes.watch import _replicas, _sampler, _samples
from safe_modules.fixes.watch import _weights as _watched_weights
from scenarios import require_hybrid_fsdp2, stock
from scenarios.watch.jobs import LATE, LONG, Job, Model, quietly

STEPS = range(1, 19)


def _weights(job):
    return nn.utils.parameters_to_vector(job.net.parameters()).tolist()


def _average(job):
    for parameter in job.net.parameters():
        dist.all_reduce(parameter.data.div_(dist.get_world_size()))


def local_sgd_by_hand(device, strategy="ddp", **options):
    job = Job(device, strategy, **options)
    for step in STEPS:
        with job.model.no_sync() if step > 3 and step % 5 else contextlib.nullcontext():
            job.model(job.batch(step)).backward()
        job.update()
        if step % 5 == 0:
            _average(job)
    return _weights(job)


def local_sgd_under_fsdp1(device):
    return local_sgd_by_hand(device, "fsdp1", sharding_strategy=torch.distributed.fsdp.ShardingStrategy.NO_SHARD)


def _with_a_hook(device, state, hook):
    job = Job(device)
    job.model.register_comm_hook(state, hook)
    job.steps(1, 9)
    return _weights(job)


def post_local_sgd(device):
    state = post_localSGD_hook.PostLocalSGDState(None, dist.new_subgroups(1)[0], 2)
    return _with_a_hook(device, state, post_localSGD_hook.post_localSGD_hook)


def an_all_reduce_hook_on_a_subgroup(device):
    return _with_a_hook(device, dist.new_subgroups(1)[0], default_hooks.allreduce_hook)


def join_with_momentum(device):
    job = Job(device, make_optimizer=torch.optim.Adam)
    for epoch in range(4):
        with job.model.join():
            job.steps(1, 3 + 2 * ((epoch + job.rank) % 2))
    return _weights(job)


def models_in_groups_of_their_own(device):
    job = Job(device, net=Model(seed=dist.get_rank()), process_group=dist.new_subgroups(1)[0])
    job.steps(1, 9)
    return _weights(job)


def a_head_for_each_rank(device):
    net = Model(seed=dist.get_rank())
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["head.weight", "head.bias"])
    job = Job(device, net=net)
    job.steps(1, 9)
    return _weights(job)


def buffers_and_frozen_state_of_each_rank(device):
    net = Model()
    net.stem = nn.Sequential(net.stem, nn.BatchNorm1d(8))
    net.queue = nn.Parameter(torch.zeros(4, 8), requires_grad=False)
    job = Job(device, net=net, broadcast_buffers=False)
    for step in STEPS:
        net.queue.copy_(job.batch(step))
        job.step(step)
    return _weights(job)


def noise_of_each_rank_in_the_forward(device):
    job = Job(device)
    for step in STEPS:
        clean = job.net.head.weight.data.clone()
        job.net.head.weight.data += job.batch(step)[0] / 100
        job.model(job.batch(step)).backward()
        job.net.head.weight.data.copy_(clean)
        job.update()
    return job.batch(0).tolist()


def noise_that_the_step_takes_out(device):
    """As under Lightning, whose forward and backward run inside the optimizer's step."""
    job = Job(device)
    for step in STEPS:
        clean = job.net.head.weight.data.clone()
        job.net.head.weight.data += job.batch(step)[0] / 100

        def closure(step=step, clean=clean):
            job.model(job.batch(step)).backward()
            job.net.head.weight.data.copy_(clean)

        job.optimizer.step(closure)
        job.optimizer.zero_grad()
    return job.batch(0).tolist()


def a_trial_step_that_rounds(device):
    net = Model()
    net.stem = nn.Sequential(net.stem, nn.LayerNorm(8))
    job = Job(device, net=net, lr=2e-5)
    for step in STEPS:
        with job.model.no_sync():
            job.model(job.batch(step)).backward()
        offsets = [(each.data, each.grad / 20) for each in job.net.parameters()]
        job.optimizer.zero_grad()
        for values, offset in offsets:
            values.add_(offset)
        job.model(job.batch(step)).backward()
        for values, offset in offsets:
            values.sub_(offset)
        job.update()
    return _weights(job)


def noise_under_long_accumulation(device):
    job = Job(device)
    for batch in range(1, 65):
        clean = job.net.head.weight.data.clone()
        job.net.head.weight.data += job.batch(batch)[0] / 100
        job.model(job.batch(batch)).backward()
        job.net.head.weight.data.copy_(clean)
        if batch % 32 == 0:
            job.update()
    return job.batch(0).tolist()


def twins_that_step_in_either_order(device):
    twins = [Job(device), Job(device, net=Model(seed=1))]
    for step in STEPS:
        sum(each.model(each.batch(step)) for each in twins).backward()
        for each in twins[:: -1 if dist.get_rank() else 1]:
            each.update()
    return _weights(twins[dist.get_rank()])


def a_lazy_layer_that_has_not_run(device):
    net = Model()
    net.later = nn.LazyLinear(2)
    job = Job(device, "plain", net)
    return [job.step(step) for step in STEPS]


def rank_0_evaluates_a_gathered_model(device):
    job = Job(device, "zero3")
    job.steps(1, 3)
    with sys.modules["deepspeed"].zero.GatheredParameters(list(job.net.parameters())), torch.no_grad():
        score = job.net.stem(job.batch(0)).sum().item() if job.rank == 0 else None
    time.sleep(LONG / 2)
    return score


def rank_0_previews_a_gathered_model_with_gradients_on(device):
    net = Model()
    net.forward = lambda x: net.head(checkpoint(net.image, net.stem(x), use_reentrant=True)).square().mean()
    del net.audio
    job = Job(device, "zero3", net=net)
    job.steps(1, 5)
    with sys.modules["deepspeed"].zero.GatheredParameters(list(net.parameters())):
        score = net(job.batch(0)).item() if job.rank == 0 else None
    job.steps(6, 20)
    return score


def wrapped_only_to_predict(device):
    net = Model().to(device)
    with torch.inference_mode():
        return nn.parallel.DistributedDataParallel(net)(
            torch.full((2, 8), float(dist.get_rank()), device=device)
        ).item()


def a_share_that_is_stepped_and_then_broadcast(device):
    job = Job(device)
    parameters = list(job.net.parameters())
    job.optimizer = torch.optim.Adam(parameters[job.rank :: 2])
    for step in STEPS:
        for position, each in enumerate(parameters):
            dist.broadcast(each.data, position % 2)
        job.net.zero_grad()
        job.step(step)
    return _weights(job)


def zero_redundancy(device):
    job = Job(device)
    job.optimizer = ZeroRedundancyOptimizer(job.model.parameters(), torch.optim.Adam, lr=0.01)
    job.steps(1, 9)
    return job.optimizer.optim.state_dict()["state"][0]["exp_avg"].tolist()


def twin_models_and_a_private_one(device):
    actor, critic, private = Job(device), Job(device, net=Model(seed=1)), Job(device, "plain")
    for step in STEPS:
        (actor.model(actor.batch(step)) + critic.model(critic.batch(step))).backward()
        actor.update()
        critic.update()
        if actor.rank == 0 and step % 3 == 0:
            private.step(step)
    return _weights(private)


def an_average_swapped_in_on_rank_0(device):
    job = Job(device)
    average = copy.deepcopy(job.net.state_dict())
    for step in STEPS:
        job.step(step)
        if job.rank == 0:
            own = copy.deepcopy(job.net.state_dict())
            job.net.load_state_dict(average)
            with torch.no_grad():
                score = job.net(job.batch(step)).item()
            job.net.load_state_dict(own)
    return score if job.rank == 0 else None


def _overflows(device):
    job, scaler = Job(device), torch.amp.GradScaler(device, init_scale=2.0**127)
    for step in range(40):
        scaler.scale(job.model(job.batch(step)) * 64).backward()
        scaler.step(job.optimizer)
        scaler.update()
        job.optimizer.zero_grad()
    return scaler.get_scale() < 2.0**125


def _every_batch_is_dropped(device):
    job = Job(device)
    job.steps(1, 2)
    for step in range(70):
        job.model(job.batch(step) * math.nan).backward()
        job.optimizer.zero_grad()
    return all(map(math.isfinite, _weights(job)))


def _a_rollback(device):
    job = Job(device)
    for step in STEPS:
        before = copy.deepcopy(job.net.state_dict())
        job.step(step, x=job.batch(step) * (math.nan if step in (4, 9, 10) else 1))
        if not all(map(math.isfinite, _weights(job))):
            job.net.load_state_dict(before)
    return all(map(math.isfinite, _weights(job)))


def _a_rollback_after_bad_losses(device):
    job, bad_losses = Job(device), 0
    good = copy.deepcopy(job.net.state_dict())
    for step in range(1, 30):
        loss = job.step(step, x=job.batch(step) * (math.nan if step in (4, 16) else 1))
        if (bad_losses := bad_losses + math.isnan(loss)) > 3:
            job.net.load_state_dict(good)
            bad_losses = 0
    return all(map(math.isfinite, _weights(job)))


def _a_rollback_under_long_accumulation(device, by_hand=False):
    """It skips each step whose loss is not finite, and rolls back after five of them."""
    job, skipped = Job(device), 0
    good = copy.deepcopy(job.net.state_dict())
    for step in range(1, 12):
        for _ in range(16):
            (loss := job.model(job.batch(step))).backward()
        if step == 3:
            job.net.head.bias.grad.fill_(math.nan)
        if loss.isfinite() and by_hand:
            job.net.head.bias.data -= job.net.head.bias.grad / 100
        elif loss.isfinite():
            job.optimizer.step()
        elif (skipped := skipped + 1) == 5:
            job.net.load_state_dict(good)
        job.net.zero_grad()
    return skipped == 5 and all(map(math.isfinite, _weights(job)))


def _a_rollback_under_accumulation_by_hand(device):
    return _a_rollback_under_long_accumulation(device, by_hand=True)


def _masks_and_unused_memory(device):
    net = Model()
    net.mask, net.unused = nn.Parameter(torch.zeros(3)), nn.Parameter(torch.full((3,), math.nan))
    job = Job(device, net=net, find_unused_parameters=True)
    job.steps(1, 3)
    net.mask.data[:2] = torch.tensor([math.inf, -math.inf])
    job.steps(4, 20)
    return not net.mask.isfinite().all()


def _an_infinite_cap_and_batches_with_no_label(device):
    net = Model()
    net.cap, net.unused = nn.Parameter(torch.tensor([math.inf, 5.0])), nn.Parameter(torch.tensor(math.nan))
    job = Job(device, net=net, find_unused_parameters=True)
    for step in range(1, 24):
        job.backward(job.model(job.batch(step)) + (math.nan if 10 <= step < 15 else 0))
        job.update()
    return job.net.head.weight.isfinite().all()


def _an_infinite_cap_and_no_label_at_first(device):
    net = Model()
    net.cap = nn.Parameter(torch.tensor([math.inf, 5.0]))
    job = Job(device, net=net, find_unused_parameters=True)
    for step in range(1, 9):
        job.backward(job.model(job.batch(step)) + (math.nan if step < 4 else 0))
        job.update()
    return job.net.head.weight.isfinite().all()


def _a_unit_under_two_names_in_each_ranks_order(device):
    net, mesh = Model(), init_device_mesh(device, (2,))
    languages = nn.ModuleDict(dict.fromkeys(["de", "fr"][:: 1 - 2 * dist.get_rank()], net.image))
    del net.image
    net.languages, vars(net)["image"] = languages, languages["de"]
    job = Job(device, "plain", net=net)
    for unit in (net.image, net):
        fully_shard(unit, mesh=mesh)
    job.optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    job.steps(1, 3)


def _an_average_in_the_model_that_rank_0_keeps(device):
    net = Model()
    net.average = torch.optim.swa_utils.AveragedModel(net.head)
    job = Job(device, net=net, find_unused_parameters=True)
    for step in range(1, 34):
        job.step(step)
        if job.rank == 0:
            net.average.update_parameters(net.head)


def _an_average_that_no_optimizer_holds(device, strategy, by_hand=False):
    """Its gradients are zeros, as where a script avoids `find_unused_parameters`."""
    net = Model()
    net.average, forward = copy.deepcopy(net.head), net.forward
    net.forward = lambda x: forward(x) + 0 * net.average(x).sum()
    job = Job(device, strategy, net, lambda parameters, **options: torch.optim.SGD(list(parameters)[:-2], **options))
    for step in range(1, 70 if by_hand else 19):
        if by_hand:
            job.model(job.batch(step)).backward()
            for each in net.parameters():
                each.data -= 0.01 * each.grad
            net.zero_grad()
        else:
            job.step(step)
        for name in ("weight", "bias") if job.rank == 0 and step % 3 == 1 else ():
            job.values_of(f"average.{name}").lerp_(job.values_of(f"head.{name}"), 0.5)


def _rank_0_runs_persistent_weights_with_gradients_on(device):
    net = Model()
    forward = net.forward
    net.forward = lambda x, features=False: net.stem(x) if features else forward(x)
    job = Job(device, "zero3", net, zero_optimization={"stage": 3, "reduce_bucket_size": 10_000})
    for step in STEPS:
        job.step(step)
        if job.rank == 0 and step % 4 == 3:
            job.model(job.batch(0), True)
    time.sleep(2 * LONG * (job.rank == 0))
    dist.barrier()


def _a_part_of_a_model_that_one_rank_has_collected(device):
    gc.disable()
    job = Job(device, "fsdp2")
    fully_shard(nn.Sequential(job.net), mesh=init_device_mesh(device, (2,)))
    if job.rank == 0:
        gc.collect()
    job.steps(1, 4)


def _shares_that_are_exchanged_inside_a_closure(device):
    job = Job(device)
    parameters = list(job.net.parameters())
    optimizer = torch.optim.SGD(parameters[job.rank :: 2], 0.01)

    def closure():
        for number, each in enumerate(parameters):
            dist.broadcast(each.data, number % 2)
        job.net.zero_grad()
        job.model(job.batch(step)).backward()

    for step in STEPS:  # noqa: B007
        optimizer.step(closure)


def _a_frozen_tower_in_each_ranks_grad_mode(device):
    net = Model()
    net.image = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4))).requires_grad_(False)

    def forward(x):
        with torch.set_grad_enabled(dist.get_rank() == 1):
            features = net.image(x)
        return net.head(net.audio(net.stem(features))).square().mean()

    net.forward = forward
    Job(device, "zero3", net).steps(1, 9)


def _each_rank_in_a_mode_of_its_own(device, mode):
    job = Job(device, "zero3")
    for step in STEPS:
        job.step(step)
        if mode == "training":  # As after rank 0 has sampled from a model that was loaded in eval mode.
            job.net.train(job.rank == 0)
        elif mode == "grad":
            with torch.set_grad_enabled(job.rank == 0):
                job.model(job.batch(0))
    time.sleep(2 * LONG * (job.rank == 0))
    dist.barrier()


def _each_rank_evaluates_the_head_its_own_way(device, is_external):
    """In as many chunks as it likes if the model holds the head's weights, or else only on rank 0."""
    net = Model()
    forward = net.forward

    def score(x, chunks=None):
        if chunks is None:
            return forward(x)
        hidden = net.audio(net.image(net.stem(x)))
        return [net.head(hidden) for _ in range(chunks)]

    net.forward = score
    job, deepspeed = Job(device, "zero3", net), importlib.import_module("deepspeed")
    for each in net.head.parameters() if is_external else ():
        deepspeed.zero.register_external_parameter(net, each)
    for step in STEPS:
        job.step(step)
        if step % 4 == 0:
            with torch.no_grad():
                job.model(job.batch(0), 2 + job.rank if is_external else 1 - job.rank)
            if not is_external:
                job.model.empty_partition_cache()


def _a_second_forward_on_weights_that_are_kept_for_backward(device, place):
    job = Job(device, "zero3")
    job.steps(1, 4)
    for step in STEPS:
        for each in ("first", "training", "last"):
            if each == "training":
                loss = job.model(job.batch(step))
            elif each == place and step % 2 == job.rank:
                with torch.no_grad():
                    job.model(job.batch(0))
        job.backward(loss)
        job.update()


def _one_rank_takes_the_gradient_of_its_input(device):
    net = Model()
    net.stem.requires_grad_(False)
    job = Job(device, "zero3", net)
    for step in STEPS:
        job.step(step, x=job.batch(step).requires_grad_(job.rank == 0 or step < 6))


def _noise_on_one_rank_alone(device):
    job = Job(device)
    for step in range(1, 19):
        job.values_of("head.bias").add_(noise := job.rank * job.batch(step)[0] / 100)
        job.step(step)
        job.values_of("head.bias").sub_(noise)


def _a_trial_step_and_a_statistic_in_the_groups(device):
    job = Job(device)
    for step in range(1, 19):
        offsets = [(each.data, job.batch(step)[0, 0] / 10) for each in job.net.parameters()]
        for values, offset in offsets:
            values.add_(offset)
        (loss := job.model(job.batch(step))).backward()
        for values, offset in offsets:
            values.sub_(offset)
        job.optimizer.param_groups[0]["last_loss"] = loss.item()
        job.update()


def _rank_0_samples_before_the_first_forward(device):
    job, mesh = Job(device, "plain"), init_device_mesh(device, (2,))
    units = [fully_shard(each, mesh=mesh) for each in (job.net.image, job.net.audio, job.net)]
    job.optimizer = torch.optim.SGD(job.net.parameters(), lr=0.01)
    for unit in units:
        unit.unshard()
    with torch.no_grad():
        sample = job.model(job.batch(0)).item() if job.rank == 0 else None
    for unit in units:
        unit.reshard()
    job.steps(1, 4)
    return sample


def _rank_0_is_slow(device):
    job = Job(device)
    job.steps(1, 2)
    time.sleep(2 * LONG * (job.rank == 0))
    job.steps(3, 4)


def _busy_beside_an_asynchronous_collective(device):
    """Each has begun one that the other has not, as in a ring of waits."""
    first, second = (dist.new_group(backend="gloo") for _ in range(2))
    if dist.get_rank() == 0:
        work = dist.all_reduce(torch.ones(1), group=first, async_op=True)
        time.sleep(2 * LONG)
        dist.barrier(second)
        work.wait()
    else:
        dist.barrier(second)
        dist.all_reduce(torch.ones(1), group=first)


def _a_thread_will_make_the_call(device):
    first, second = (dist.new_group(backend="gloo") for _ in range(2))
    if dist.get_rank() == 0:
        (saver := threading.Thread(target=lambda: (time.sleep(2 * LONG), dist.barrier(first)))).start()
        dist.barrier(second)
        saver.join()
    else:
        dist.barrier(first)
        dist.barrier(second)


def _handles_that_are_kept_and_a_call_that_was_refused(device):
    group, other = dist.new_group(backend="gloo"), 1 - dist.get_rank()
    handles = [dist.isend(torch.ones(1), other, group), dist.irecv(torch.ones(1), other, group)]
    with contextlib.suppress(RuntimeError):
        dist.all_to_all(list(torch.ones(2, 1)), list(torch.ones(2, 1)), group)
    time.sleep(LATE + 1)
    for each in handles:
        each.wait()


def _a_future_of_something_else(device):
    future = torch.futures.Future()
    threading.Timer(LATE + 1, future.set_result, [None]).start()
    future.wait()


def _a_barrier_with_a_longer_timeout(device):
    if "timeout" in inspect.signature(dist.barrier).parameters:
        group = dist.new_group(backend="gloo")
        time.sleep((LATE + 1) * (dist.get_rank() == 0))
        dist.barrier(group, timeout=datetime.timedelta(days=1))


def _a_loop_over_receives_that_were_posted_in_advance(device):
    group, count = dist.new_group(backend="gloo"), 4 * (LATE + 1)
    for handle in [dist.irecv(torch.ones(1), 0, group) for _ in range(count * dist.get_rank())]:
        handle.wait()
    for _ in range(count * (1 - dist.get_rank())):
        time.sleep(0.25)
        dist.send(torch.ones(1), 1, group)


def _a_wait_for_a_child_process(device):
    os.posix_spawnp("sleep", ["sleep", str(LATE + 1)], os.environ)
    os.wait()


def _a_chain_of_receives(device):
    group, rank, value = dist.new_group(backend="gloo"), dist.get_rank(), torch.ones(1)
    time.sleep(2 * LONG) if rank == 0 else dist.recv(value, rank - 1, group)
    if rank < 2:
        dist.send(value, rank + 1, group)


def _a_receive_beside_an_open_collective(device, how):
    """Rank 2 is slow to send the batch, which rank 0 then shares."""
    everyone, metrics, learners = (dist.new_group(each, backend="gloo") for each in ([0, 1, 2], [0, 1], [0, 1]))
    batch, loss = torch.ones(1), torch.ones(1)
    if dist.get_rank() == 2:
        time.sleep(2 * LONG)
        dist.send(batch, 0, everyone)
    elif dist.get_rank() == 0:
        work = dist.all_reduce(loss, group=metrics, async_op=True)
        if how == "in a schedule":
            pipelining.schedules._wait_batch_p2p([dist.irecv(batch, 2, everyone)])
        else:
            dist.irecv(batch, 2, everyone).wait() if how == "irecv" else dist.recv(batch, 2, everyone)
        dist.broadcast(batch, 0, learners)
        work.wait()
    else:
        dist.broadcast(batch, 0, learners)
        dist.all_reduce(loss, group=metrics)


def _a_group_with_an_inference_engine(device, folder):
    """As RLHF trainers make it. Rank 2 plays the engine, which is rank 1 of that group."""
    c10d, rank, trainers = dist.distributed_c10d, dist.get_rank(), dist.new_group([0, 1], backend="gloo")
    if rank != 1:
        store = dist.FileStore(str(folder / "engine"), 2)
        timeout = datetime.timedelta(seconds=60)
        group, _ = c10d._new_process_group_helper(2, rank // 2, [], "gloo", store, group_name="sync", timeout=timeout)
        c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
        time.sleep(rank * LONG)
        dist.broadcast(torch.ones(1), 0, group)
    if rank != 2:
        dist.barrier(trainers)


def _a_time_out_that_was_raised(device):
    group = dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=30))
    raise_it = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    for each in (group, dist.group.WORLD)[: 1 + (device == "cpu")]:
        raise_it(datetime.timedelta(hours=1), each)
    time.sleep(2 * LONG * (dist.get_rank() == 0))
    dist.barrier(group)


def _a_script_that_joins_all_threads(device):
    Job(device).steps(1, 2)
    for each in threading.enumerate():
        if each.name == "safe-modules":
            each.join()


def _a_copy_on_rank_0_before_two_models_of_one_shape(device):
    first = Job(device)
    average = copy.deepcopy(first.model) if first.rank == 0 else None
    twins = [Job(device, net=Model(seed)) for seed in (1, 2)]
    optimizer = torch.optim.SGD([each for twin in twins for each in twin.model.parameters()], 0.01)
    for step in STEPS:
        sum(twin.model(twin.batch(step)) for twin in twins).backward()
        optimizer.step()
        optimizer.zero_grad()
    return average is None


def _two_models_of_one_shape_on_groups_of_their_own(device):
    twins = [Job(device, net=Model(seed), process_group=dist.new_group()) for seed in (1, 2)]
    for step in range(1, 5):
        for twin in twins:
            twin.backward(twin.model(twin.batch(step)))
            time.sleep(LONG / 3 * (twin.rank == 0 and twin is twins[1]))
            twin.update()


def _a_rollback_inside_a_closure(device):
    job = Job(device)
    good = copy.deepcopy(job.net.state_dict())

    def closure():
        job.optimizer.zero_grad()
        if not all(map(math.isfinite, _weights(job))):
            job.net.load_state_dict(good)
        job.model(job.batch(step) * (math.nan if step == 4 else 1)).backward()

    for step in STEPS:  # noqa: B007
        job.optimizer.step(closure)


def _local_sgd_with_no_step_to_be_seen(device):
    job = Job(device)
    for step in range(1, 65):
        with job.model.no_sync() if step % 4 else contextlib.nullcontext():
            job.model(job.batch(step)).backward()
        for each in job.model.parameters():
            each.data -= 0.1 * each.grad
            each.grad = None
            if step % 4 == 0:
                dist.all_reduce(each.data.div_(2))


def _local_sgd_that_zeroes_gradients_in_place(device):
    _replicas._MOST_ACCUMULATION = 20
    job = Job(device)
    for step in range(1, 65):
        with job.model.no_sync() if step % 4 else contextlib.nullcontext():
            job.model(job.batch(step)).backward()
        for each in job.model.parameters():
            each.data -= 0.1 * each.grad
            each.grad.zero_()
    _average(job)


def _local_sgd_whose_optimizer_clears_the_gradients(device):
    class Clearing(torch.optim.Optimizer):
        def step(self):
            for each in self.param_groups[0]["params"]:
                each.data -= 0.1 * each.grad
                each.grad = None

    return local_sgd_by_hand(device, make_optimizer=lambda parameters, **defaults: Clearing(parameters, defaults))


def _a_trial_step_and_a_step_by_hand(device):
    """First-order MAML."""
    job = Job(device)
    parameters = list(job.net.parameters())
    for step in range(1, 70):
        clean = [each.data.clone() for each in parameters]
        for each, gradient in zip(
            parameters, torch.autograd.grad(job.net(job.batch(step + 100)), parameters), strict=True
        ):
            each.data -= 0.1 * gradient
        job.model(job.batch(step)).backward()
        for each, values in zip(parameters, clean, strict=True):
            each.data.copy_(values - 0.01 * each.grad)
        job.model.zero_grad()


def _noise_that_is_taken_out_after_the_step(device, strategy="ddp", first_step=1):
    """As adversarial weight perturbation does."""
    job = Job(device, strategy)
    job.steps(1, first_step - 1)
    for step in STEPS[first_step - 1 :]:
        job.values_of("head.bias").add_(noise := random_tensor(8, seed=2 * step + job.rank, device=device) / 100)
        job.step(step)
        job.values_of("head.bias").sub_(noise)


def _noise_that_begins_at_a_sample(device):
    _noise_that_is_taken_out_after_the_step(device, first_step=8)


def _noise_on_a_layer_of_each_ranks_choice(device):
    job = Job(device)
    values = job.values_of(("head.bias", "audio.bias")[job.rank])
    for step in STEPS:
        values.add_(noise := random_tensor(8, seed=step, device=device) / 100)
        job.step(step)
        values.sub_(noise)


def _an_attack_on_the_weights(device, under_no_sync=False, attacks=lambda *_: True, by_hand=False, micro_batches=1):
    """Each rank has one batch, so its attack is nearly the same in every step."""
    job = Job(device)
    weight, batch = job.net.head.weight, job.batch(0)
    for step in range(1, 70 if by_hand else 19):
        if under_no_sync:
            with job.model.no_sync():
                job.model(batch).backward()
            gradient = weight.grad
            job.optimizer.zero_grad()
        else:
            (gradient,) = torch.autograd.grad(job.net(batch), weight)
        weight.data.add_(attack := attacks(job.rank, step) * gradient / gradient.norm() / 10)
        for _ in range(micro_batches - 1):
            with job.model.no_sync():
                job.model(batch).backward()
        job.model(batch).backward()
        if by_hand:
            weight.data.sub_(weight.grad / 100)
            job.net.zero_grad()
        else:
            job.update()
        weight.data.sub_(attack)


def _an_attack_found_under_no_sync(device):
    _an_attack_on_the_weights(device, under_no_sync=True)


def _an_attack_on_accumulated_batches(device):
    _an_attack_on_the_weights(device, micro_batches=2)


def _an_attack_that_is_found_unseen(device, strategy="ddp"):
    """On a proxy model, or with no backward at all. The rate is low, so it hardly changes from step to step."""
    job = Job(device, strategy, lr=1e-4)
    weight = job.values_of("head.weight")
    for _ in range(18):
        weight.add_(attack := (weight + job.rank).sin() / 10)
        job.step(0)
        weight.sub_(attack)


def _an_unseen_attack_under_deepspeed(device):
    _an_attack_that_is_found_unseen(device, "zero0")


def _an_attack_that_one_rank_begins(device):
    _an_attack_on_the_weights(device, attacks=lambda rank, step: rank == 1 and step >= 8)


def _an_attack_and_a_step_by_hand(device):
    _an_attack_on_the_weights(device, by_hand=True)


def _noise_on_a_replicated_dtensor(device):
    _noise_that_is_taken_out_after_the_step(device, "tp")


def _an_attack_on_an_embedding_that_rounds(device):
    """FGM. The first row is padding, and never moves."""
    net = Model()
    net.stem = nn.Sequential(nn.Embedding(50, 8, padding_idx=0), net.stem)
    net.forward = lambda tokens: net.head(net.audio(net.image(net.stem(tokens)))).square().mean()
    job = Job(device, net=net)
    table = job.values_of("stem.0.weight").mul_(0.02)
    for step in STEPS:
        tokens = (job.batch(step).abs() * 10).long()
        with job.model.no_sync():
            job.model(tokens).backward()
        gradient = net.stem[0].weight.grad
        table.add_(attack := gradient / gradient.norm())
        job.model(tokens).backward()
        table.sub_(attack)
        job.update()


def _noise_under_deepspeed(device):
    _noise_that_is_taken_out_after_the_step(device, "zero0")


def _a_trial_step_that_rounds_few_values(device):
    """SAM, where most gradients are too small to move their weights."""
    job = Job(device, lr=2e-5)
    for step in range(1, 34):
        with job.model.no_sync():
            job.model(job.batch(step)).backward()
        offsets = [(each.data, each.grad * 10.0 ** -(1 + n)) for n, each in enumerate(job.net.parameters())]
        job.optimizer.zero_grad()
        for values, offset in offsets:
            values.add_(offset)
        job.model(job.batch(step)).backward()
        for values, offset in offsets:
            values.sub_(offset)
        job.update()


def _a_trial_step_that_rounds_one_value(device):
    """On any processor, it leaves rank 1's value one bit off, and rank 0's as it was."""
    net = Model()
    net.head.bias.data[0] = 1 + 2**-23
    job = Job(device, net=net, lr=1e-20)
    value, offset = job.values_of("head.bias")[:1], (0.5, 2)[job.rank]
    for step in range(1, 10):
        value.add_(offset * (step == 4))
        job.model(job.batch(step)).backward()
        value.sub_(offset * (step == 4))
        job.update()
    assert value.item() == (1 + 2**-23, 1)[job.rank]


def _a_probe_that_rank_0_evaluates_at_another_point(device):
    """As a schedule-free optimizer's eval() and train() do."""
    net = Model().requires_grad_(False)
    net.head = nn.Sequential(nn.Linear(8, 128, bias=False), nn.Linear(128, 8).requires_grad_(False))
    job = Job(device, net=net)
    values = job.values_of("head.0.weight")
    start = values.clone()
    for step in STEPS:
        job.step(step)
        if job.rank == 0 and step % 5 == 0:
            values.lerp_(start, 1 - 1 / 0.9).lerp_(start, 1 - 0.9)


def _looks_with_an_optimizer_for_each_weight(device, strategy):
    net = Model()
    net.stem = nn.Sequential(*(nn.Linear(8, 8) for _ in range(10)))
    job, looks = Job(device, strategy, net), []
    optimizers = [torch.optim.SGD([each], 0.01) for each in job.net.parameters()]
    fingerprint = _sampler._fingerprints
    _sampler._fingerprints = lambda copies: (looks.append(step), fingerprint(copies))[1]
    for step in range(1, 9):
        job.model(job.batch(step)).backward()
        for each in optimizers:
            each.step()
        job.net.zero_grad()
    return looks.count(6), looks.count(7)


def _walks_with_an_optimizer_for_each_weight(device):
    job, walks, built_models = Job(device), [], _watched_weights._built_models
    optimizers = [torch.optim.SGD([each], 0.01) for each in job.net.parameters()]
    _watched_weights._built_models = lambda: (walks.append(step), built_models())[1]
    for step in range(1, 5):
        job.model(job.batch(step)).backward()
        for each in optimizers:
            each.step()
    return walks


def _replicas_that_step_layers_of_their_own(device):
    job = Job(device, "hsdp2")
    layers = job.net.image, job.net.audio
    job.optimizer = torch.optim.SGD(layers[job.rank].parameters(), 0.01)
    for step in STEPS:
        job.step(step)
        for owner, layer in enumerate(layers):
            for each in layer.parameters():
                dist.broadcast(each.data.to_local(), owner)


def _a_debugger(device):
    class Slow(io.StringIO):
        def readline(self, *_):
            time.sleep(LATE + 1)
            return "continue\n"

    if dist.get_rank() == 0:
        pdb.Pdb(stdin=Slow(), stdout=io.StringIO(), nosigint=True, readrc=False).set_trace()
    dist.barrier()


class _Spy(collections.deque):
    watchers = frozenset()

    def append(self, sample):
        self.watchers |= {sample.watcher.id}
        super().append(sample)


def _healthy(device, strategy):
    _samples.offered = _Spy()
    job = Job(device, strategy)
    losses = [job.step(step) for step in range(1, 10)]
    return losses, _samples.offered.watchers


def _loaded_into_empty_memory(device):
    """torch makes an optimizer's state by a step on zeros, before the weights are loaded."""
    first = Job(device, "hsdp2", make_optimizer=torch.optim.Adam)
    second = Job(device, "hsdp2", Model(seed=1 + dist.get_rank()), torch.optim.Adam)
    first.steps(1, 2)
    weights, state = get_state_dict(first.model, first.optimizer)
    set_state_dict(second.model, second.optimizer, model_state_dict=weights, optim_state_dict=copy.deepcopy(state))
    return [each.step(3) for each in (first, second)]


class TestLookAlikes:
    @pytest.mark.parametrize(
        "program",
        [
            pytest.param(local_sgd_by_hand, marks=pytest.mark.quick),
            *(local_sgd_under_fsdp1, post_local_sgd, an_all_reduce_hook_on_a_subgroup, join_with_momentum),
            *(models_in_groups_of_their_own, a_head_for_each_rank, buffers_and_frozen_state_of_each_rank),
            *(noise_of_each_rank_in_the_forward, a_share_that_is_stepped_and_then_broadcast, zero_redundancy),
            *(noise_that_the_step_takes_out, a_trial_step_that_rounds, wrapped_only_to_predict),
            *(noise_under_long_accumulation, twins_that_step_in_either_order, a_lazy_layer_that_has_not_run),
            rank_0_previews_a_gathered_model_with_gradients_on,
            *(rank_0_evaluates_a_gathered_model, _rank_0_samples_before_the_first_forward),
            *(twin_models_and_a_private_one, an_average_swapped_in_on_rank_0),
        ],
    )
    def test_ranks_that_are_meant_to_differ(self, device, tmp_path, program):
        first, second = quietly(program, 2, device, tmp_path)
        assert first != second or program is join_with_momentum

    @pytest.mark.parametrize(
        "program",
        [
            *(_overflows, _every_batch_is_dropped, _a_rollback, _a_rollback_after_bad_losses, _masks_and_unused_memory),
            *(_a_rollback_under_long_accumulation, _a_rollback_under_accumulation_by_hand),
            *(_an_infinite_cap_and_batches_with_no_label, _an_infinite_cap_and_no_label_at_first),
        ],
    )
    def test_values_that_are_not_finite_and_do_no_harm(self, device, tmp_path, program):
        assert all(quietly(program, 2, device, tmp_path))

    @pytest.mark.parametrize(
        "program",
        [
            *(_rank_0_is_slow, _busy_beside_an_asynchronous_collective, _a_thread_will_make_the_call, _a_debugger),
            *(_handles_that_are_kept_and_a_call_that_was_refused, _a_future_of_something_else),
            *(_a_barrier_with_a_longer_timeout, _a_time_out_that_was_raised, _a_script_that_joins_all_threads),
            *(_a_loop_over_receives_that_were_posted_in_advance, _a_wait_for_a_child_process),
        ],
    )
    def test_waits_that_end(self, device, tmp_path, program):
        quietly(program, 2, device, tmp_path)

    @pytest.mark.parametrize(
        "how", ["recv", "irecv", *["in a schedule"] * hasattr(pipelining.schedules, "_wait_batch_p2p")]
    )
    def test_a_receive_beside_an_open_collective(self, device, tmp_path, how):
        quietly(_a_receive_beside_an_open_collective, 3, device, tmp_path, how)

    @pytest.mark.parametrize(
        "program",
        [
            _a_copy_on_rank_0_before_two_models_of_one_shape,
            *(_local_sgd_with_no_step_to_be_seen, _local_sgd_that_zeroes_gradients_in_place),
            *(_local_sgd_whose_optimizer_clears_the_gradients, _a_trial_step_and_a_step_by_hand),
            *(_noise_that_is_taken_out_after_the_step, _noise_that_begins_at_a_sample, _noise_on_a_replicated_dtensor),
            *(_an_attack_on_an_embedding_that_rounds, _noise_under_deepspeed, _a_trial_step_that_rounds_few_values),
            *(_a_trial_step_that_rounds_one_value, _a_probe_that_rank_0_evaluates_at_another_point),
            *(_two_models_of_one_shape_on_groups_of_their_own, _noise_on_a_layer_of_each_ranks_choice),
            *(_an_attack_on_the_weights, _an_attack_found_under_no_sync, _an_attack_on_accumulated_batches),
            *(_an_attack_that_one_rank_begins, _an_attack_and_a_step_by_hand),
            *(_a_unit_under_two_names_in_each_ranks_order, _noise_on_one_rank_alone),
            *(_a_trial_step_and_a_statistic_in_the_groups, _an_average_in_the_model_that_rank_0_keeps),
            *(_an_attack_that_is_found_unseen, _an_unseen_attack_under_deepspeed),
            *(_a_part_of_a_model_that_one_rank_has_collected, _shares_that_are_exchanged_inside_a_closure),
        ],
    )
    def test_replicas_that_could_be_mistaken(self, device, tmp_path, program):
        quietly(program, 2, device, tmp_path)

    @pytest.mark.parametrize(
        ("strategy", "by_hand"), [*((each, False) for each in ("ddp", "hsdp1", "hsdp2", "zero2")), ("ddp", True)]
    )
    def test_an_average_that_no_optimizer_holds(self, device, tmp_path, strategy, by_hand):
        if strategy == "hsdp2":
            require_hybrid_fsdp2(device)
        quietly(
            _an_average_that_no_optimizer_holds, 4 if "hsdp" in strategy else 2, device, tmp_path, strategy, by_hand
        )

    @pytest.mark.parametrize(
        "program", [_rank_0_runs_persistent_weights_with_gradients_on, _a_frozen_tower_in_each_ranks_grad_mode]
    )
    def test_a_forward_that_gathers_nothing(self, device, tmp_path, program):
        quietly(program, 2, device, tmp_path)

    @pytest.mark.parametrize("mode", ["training", "grad"])
    def test_the_same_modules_in_different_modes(self, device, tmp_path, mode):
        quietly(_each_rank_in_a_mode_of_its_own, 2, device, tmp_path, mode)

    @pytest.mark.parametrize("is_external", [False, True])
    def test_an_evaluation_that_differs_in_whole_modules(self, device, tmp_path, is_external):
        quietly(_each_rank_evaluates_the_head_its_own_way, 2, device, tmp_path, is_external)

    @pytest.mark.parametrize("place", ["first", "last"])
    def test_one_rank_makes_a_second_forward(self, device, tmp_path, place):
        quietly(_a_second_forward_on_weights_that_are_kept_for_backward, 2, device, tmp_path, place)

    def test_one_rank_skips_the_backward_of_a_frozen_stem(self, device, tmp_path):
        quietly(_one_rank_takes_the_gradient_of_its_input, 2, device, tmp_path)

    def test_many_optimizers_cost_one_look(self, device, tmp_path):
        assert quietly(_looks_with_an_optimizer_for_each_weight, 2, device, tmp_path, "ddp") == [(0, 1)] * 2

    def test_many_optimizers_share_the_names(self, device, tmp_path):
        assert quietly(_walks_with_an_optimizer_for_each_weight, 2, device, tmp_path) == [[1, 2, 4]] * 2

    def test_optimizers_that_are_not_sampled_cost_no_look(self, device, tmp_path):
        require_hybrid_fsdp2(device)
        assert quietly(_looks_with_an_optimizer_for_each_weight, 2, device, tmp_path, "hsdp2") == [(0, 16)] * 2

    def test_replicas_that_step_layers_of_their_own(self, device, tmp_path):
        require_hybrid_fsdp2(device)
        quietly(_replicas_that_step_layers_of_their_own, 2, device, tmp_path)

    def test_a_group_that_reaches_outside_the_job(self, device, tmp_path):
        quietly(_a_group_with_an_inference_engine, 3, device, tmp_path, tmp_path)

    def test_a_rollback_inside_a_closure(self, device, tmp_path):
        quietly(_a_rollback_inside_a_closure, 2, device, tmp_path)

    def test_a_pipeline_behind_a_slow_stage(self, device, tmp_path):
        quietly(_a_chain_of_receives, 3, device, tmp_path)

    def test_replicas_that_differ_until_a_checkpoint_is_loaded(self, device, tmp_path):
        require_hybrid_fsdp2(device)
        assert all(first == second for first, second in quietly(_loaded_into_empty_memory, 4, device, tmp_path))

    @pytest.mark.parametrize(
        ("strategy", "watchers"),
        [
            *((each, {"torch.parted-replicas"}) for each in ("ddp", "tp", "zero1", "zero2")),
            *((each, {"torch.unit-order"}) for each in ("fsdp1", "fsdp2", "zero3")),
            *((each, {"torch.parted-replicas", "torch.unit-order"}) for each in ("hsdp1", "hsdp2")),
        ],
    )
    def test_a_healthy_job_is_sampled_and_keeps_its_bits(self, device, tmp_path, strategy, watchers):
        if strategy == "hsdp2":
            require_hybrid_fsdp2(device)
        size = 4 if strategy.startswith("hsdp") else 2
        expected = [(losses, watchers) for losses, _ in stock(_healthy, size, device, strategy)]
        assert quietly(_healthy, size, device, tmp_path, strategy) == expected
