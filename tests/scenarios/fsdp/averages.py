"""A second model under FSDP that has forwards and no backward, and optimizers and checkpoints that FSDP changes."""

import contextlib
import copy
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, ShardingStrategy, fully_shard
from torch.utils.flop_counter import FlopCounterMode

from safe_modules.fixes._repro import Warnings
from safe_modules.fixes._shared import works_by_layer
from safe_modules.fixes.fsdp import _kept_units, _votes
from safe_modules.fixes.fsdp.repro.torch import loss_of, outputs_of, two_layers
from scenarios import fired, patched, recorded_collectives, stock

STALE = "torch.fsdp-stale-weights"
WRAPPINGS = ["fsdp1", "fsdp1-orig", "fsdp1-grad-op", "fsdp1-prefetch", "fsdp2", "fsdp2-kept"]


def _wrap(model, wrapping, group=None):
    device = next(model.parameters()).device
    if dist.get_world_size() == 1:
        return model
    if wrapping.startswith("fsdp2"):
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        options = {"reshard_after_forward": False} if "kept" in wrapping else {}
        options |= {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)} if "bf16" in wrapping else {}
        for unit in (model[0], model):
            fully_shard(unit, mesh=mesh, **options)
        return model
    strategy = {"grad-op": ShardingStrategy.SHARD_GRAD_OP, "no-shard": ShardingStrategy.NO_SHARD}.get(wrapping[6:])
    options = {
        "device_id": device,
        "use_orig_params": wrapping[6:] in ("orig", "no-shard"),
        "sharding_strategy": strategy,
        "process_group": group,
    }
    options["forward_prefetch"] = "prefetch" in wrapping
    model[0] = FullyShardedDataParallel(model[0], **options)
    return FullyShardedDataParallel(model, **options)


def _train_with_an_average(device, wrapping, how="held", first_forward=2, micro_batches=1):
    warnings, model = Warnings(), two_layers(device)
    average, model = _wrap(copy.deepcopy(model).requires_grad_(False), wrapping), _wrap(model, wrapping)
    optimizer, pairs = (
        torch.optim.SGD(model.parameters(), lr=0.5),
        list(zip(average.parameters(), model.parameters(), strict=True)),
    )
    outputs = [outputs_of(average, device)] if first_forward == 0 else []
    for step in range(1, 8):
        with recorded_collectives() as collectives:
            for _ in range(micro_batches - 1):
                loss_of(model, step, device).backward()
                outputs.append(outputs_of(average, device))
            loss_of(model, step, device).backward()
            optimizer.step()
            optimizer.zero_grad()
            listed = list(zip(average.parameters(), model.parameters(), strict=True)) if how == "listed" else pairs
            with torch.no_grad():
                if how == "foreach":
                    torch._foreach_lerp_(*map(list, zip(*listed, strict=True)), 0.5)
                for slow, fast in listed if how in ("held", "listed", "data") else ():
                    (slow.data if how == "data" else slow).lerp_(fast, 0.5)
                for slow, fast in listed if how == "new data" else ():
                    slow.data = slow.data.lerp(fast, 0.5)
                for slow, fast in listed if how == "bias alone" else ():
                    if slow is pairs[-1][0] and slow.numel():  # Under FSDP1, only one rank has a part of it.
                        slow.lerp_(fast, 0.5)
            outputs += [outputs_of(average, device) for _ in range(2 * (step >= first_forward))]
    gathers = sum("allgather" in name for name in collectives)
    return torch.stack(outputs), gathers, warnings.text, set(fired())


def _run_a_reference_alone(device, wrapping):
    model, reference = _wrap(two_layers(device), wrapping), _wrap(two_layers(device).requires_grad_(False), wrapping)
    optimizer, outputs = torch.optim.SGD(model.parameters(), lr=0.5), [outputs_of(reference, device).tolist()]
    for step in range(3):
        loss_of(model, step, device).backward()
        optimizer.step()
        outputs += [outputs_of(reference, device).tolist()] if dist.get_rank() == 0 else []
    return outputs, fired()


def _load_between_evaluations(device, wrapping):
    model = _wrap(two_layers(device), wrapping)
    best = {name: 2 * value for name, value in model.state_dict().items()}
    outputs = [outputs_of(model, device)]
    model.load_state_dict(best)
    outputs.append(outputs_of(model, device))
    if wrapping != "fsdp1-prefetch":  # torch itself cannot prefetch within `summon_full_params`.
        with FullyShardedDataParallel.summon_full_params(model, recurse=False):
            outputs.append(outputs_of(model, device))
    return [each.tolist() for each in (*outputs, outputs_of(model, device))]


def _two_models_and_a_private_one(device, wrapping):
    generator, critic, probe = (
        _wrap(two_layers(device), wrapping),
        _wrap(two_layers(device), wrapping),
        two_layers(device),
    )
    optimizers = {each: torch.optim.SGD(each.parameters(), lr=0.1) for each in (generator, critic, probe)}

    def step(model, loss):
        model.zero_grad()
        loss.backward()
        optimizers[model].step()

    for number in range(4):
        fake = generator(torch.eye(8, device=device) + dist.get_rank())
        step(critic, critic(fake.detach()).square().mean())
        step(generator, critic(fake).mean())
        outputs = outputs_of(generator, device)
        if dist.get_rank() == 0:
            step(probe, loss_of(probe, number, device))
    return outputs.tolist()


def _evaluate_before_the_step(device, wrapping):
    model = two_layers(device)
    model[2].weight.requires_grad_(wrapping != "fsdp1-orig")  # One rank's shard of the root then has no gradient.
    model = _wrap(model, wrapping)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(3):
        loss_of(model, step, device).backward()
        outputs_of(model, device)
        optimizer.step()
        optimizer.zero_grad()
    return outputs_of(model, device)


def _distil(device, wrapping, habit):
    model, teacher = _wrap(two_layers(device), wrapping), _wrap(two_layers(device).requires_grad_(False), wrapping)
    optimizer, outputs = torch.optim.SGD(model.parameters(), lr=0.5), [outputs_of(teacher, device)]
    if habit == "unshard":
        teacher.unshard()
    for step in range(1, 10):
        counts = habit == "rank 0 counts FLOPs" and step == 2 and dist.get_rank() == 0
        with FlopCounterMode(display=False) if counts else contextlib.nullcontext():
            loss_of(model, step, device).backward()
            if habit != f"rank {dist.get_rank()} skips step {step}":
                optimizer.step()
            if habit == "load the student" and step % 4 == 0:
                teacher.load_state_dict(model.state_dict())
            if habit == "average the state":
                for slow, fast in zip(teacher.state_dict().values(), model.state_dict().values(), strict=True):
                    slow.lerp_(fast, 0.5)
            if habit == "read the head":
                outputs.append(torch.ones(teacher[2].in_features, device=device) @ teacher[2].weight.T)
            if habit == "rank 0 logs a norm" and dist.get_rank() == 0:
                outputs.append(next(teacher[2].parameters()).norm())
            if habit == "rank 0 summons the root" and dist.get_rank() == 0:
                with FullyShardedDataParallel.summon_full_params(teacher, recurse=False, writeback=False):
                    outputs.append(teacher[2].weight.sum())
            if habit == "edit the head":
                teacher[2].weight.mul_(2)
            if habit == "rank 0 calls the head" and dist.get_rank() == 0:
                teacher[2](torch.ones(teacher[2].in_features, device=device))
            if habit == "call the head":
                outputs.append(teacher[2](torch.ones(teacher[2].in_features, device=device)))
            else:
                outputs.append(teacher[2].weight.sum() if habit == "unshard" else outputs_of(teacher, device))
    return [each.tolist() for each in outputs], fired()


def _step_in_backward(device):
    model = _wrap(two_layers(device), "fsdp2")
    for parameter in model.parameters():
        optimizer = torch.optim.SGD([parameter], lr=0.5)
        parameter.register_post_accumulate_grad_hook(lambda _, own=optimizer: own.step() or own.zero_grad())
    for step in range(3):
        loss = loss_of(model, step, device)
        outputs_of(model, device)
        loss.backward()
    return outputs_of(model, device).tolist()


def _use_an_average(device, wrapping, through_data, use):
    """It is evaluated after the odd steps, and then used at the end."""
    model = two_layers(device)
    average, model = _wrap(copy.deepcopy(model).requires_grad_(False), wrapping), _wrap(model, wrapping)
    optimizer, is_sharded = torch.optim.SGD(model.parameters(), lr=0.5), dist.get_world_size() > 1
    pairs, outputs = list(zip(average.parameters(), model.parameters(), strict=True)), []
    for step in range(1, 11):
        loss_of(model, step, device).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            for slow, fast in pairs:
                (slow.data if through_data else slow).lerp_(fast, 0.5)
        if step % 2:
            if use == "unshard" and is_sharded:
                average.unshard()
            outputs.append(outputs_of(average, device))
            if use == "save the best" and step <= 5:
                average.state_dict()
    if use == "save":
        return [each.cpu() for each in average.state_dict().values()]
    if use == "summon":
        with FullyShardedDataParallel.summon_full_params(average):
            outputs.append(average[2].weight.detach().cpu().clone())
    return [*outputs, outputs_of(average, device)]


def _toggle_a_generator(device, order=1):
    generator, critic = _wrap(two_layers(device), "fsdp2"), _wrap(two_layers(device), "fsdp2")
    optimizers = {each: torch.optim.SGD(each.parameters(), lr=0.1) for each in (critic, generator)[::order]}
    for _ in range(4):
        for trained, optimizer in optimizers.items():
            for each in optimizers:
                each.requires_grad_(each is trained)
            critic(generator(torch.eye(8, device=device))).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return outputs_of(generator, device).tolist()


def _toggle_a_generator_that_goes_first(device):
    return _toggle_a_generator(device, order=-1)


def _save_inside_a_summon_for_rank_0(device):
    model = _wrap(two_layers(device), "fsdp1-orig")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        model(torch.eye(8, device=device)).mean().backward()
        optimizer.step()
        outputs_of(model, device)
        with FullyShardedDataParallel.summon_full_params(model, writeback=False, rank0_only=True):
            saved = [each.tolist() for each in model.state_dict().values()]
    return saved if dist.get_rank() == 0 else None


def _validate_in_inference_mode(device):
    model = _wrap(two_layers(device), "fsdp1-orig")
    optimizer, outputs = torch.optim.SGD(model.parameters(), lr=0.1), []
    for step in range(3):
        loss_of(model, step, device).backward()
        optimizer.step()
        with torch.inference_mode():
            outputs += [outputs_of(model, device).tolist() for _ in range(2)]
    return outputs, fired()


def _clamp_in_inference_mode(device):
    """Only one rank holds a part of that bias."""
    model, outputs = _wrap(two_layers(device), "fsdp1-orig"), []
    with torch.inference_mode():
        for _ in range(3):
            model[2].bias.clamp_(-100, 100)
            outputs.append(outputs_of(model, device).tolist())
    return outputs


def _write_a_weight_after_each_evaluation(device, through_data=False):
    model = _wrap(two_layers(device), "fsdp2")
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for step in range(5):
        with torch.no_grad():
            (model[2].bias.data if through_data else model[2].bias).fill_(step)
        (loss := loss_of(model, step, device)).backward()
        optimizer.step()
        losses.append(loss.item())
        outputs_of(model, device)
    return losses


def _write_its_data_after_each_evaluation(device):
    return _write_a_weight_after_each_evaluation(device, through_data=True)


def _give_a_teacher_a_head_for_each_step(device):
    model, teacher = _wrap(two_layers(device), "fsdp2"), _wrap(two_layers(device).requires_grad_(False), "fsdp2")
    optimizer, outputs = torch.optim.SGD(model.parameters(), lr=0.5), []
    for step in range(6):
        teacher.unshard()
        teacher[2].weight.data.fill_(step)
        outputs.append(outputs_of(teacher, device).tolist())
        teacher.reshard()
        loss_of(model, step, device).backward()
        optimizer.step()
    return outputs


def _sample_on_one_rank_and_then_validate(device, validates=True):
    model = _wrap(two_layers(device), "fsdp2")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        loss_of(model, step, device).backward()
        optimizer.step()
        for unit in (model[0], model):
            unit.unshard()
        if dist.get_rank() == 0:
            outputs_of(model, device)
        model[0].reshard()
        if validates:
            model.reshard()
            outputs_of(model, device)
    return outputs_of(model, device).tolist()


def _sample_on_one_rank_and_leave_the_root_gathered(device):
    return _sample_on_one_rank_and_then_validate(device, validates=False)


def _with_a_shortcut(device):
    """A single row skips the first layer."""
    model = two_layers(device)
    model.forward = lambda x: model[2](model[0](x) if len(x) > 1 else x)
    return model


def _preview_a_part_on_one_rank(device):
    """The other unit stays sharded, and the preview does not need it."""
    model = _wrap(_with_a_shortcut(device), "fsdp2")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        loss_of(model, step, device).backward()
        optimizer.step()
        model.unshard()
        if dist.get_rank() == 0:
            with torch.no_grad():
                model(torch.ones(1, model[2].in_features, device=device))
        model.reshard()
    return outputs_of(model, device).tolist()


def _decode_on_one_rank(device, wrapping="fsdp2"):
    """A frozen model's root is still gathered, and its other unit is not needed."""
    model, frozen = _wrap(two_layers(device), wrapping), _with_a_shortcut(device).requires_grad_(False)
    frozen, optimizer = _wrap(frozen, wrapping), torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        outputs = outputs_of(frozen, device)
        loss_of(model, step, device).backward()
        optimizer.step()
        if step == 0 and dist.get_rank() == 0:
            frozen(torch.ones(1, frozen[2].in_features, device=device))
        dist.barrier()
    return outputs.tolist()


def _waits_for_a_tower_that_one_rank_runs(device):
    model, mesh = _wrap(two_layers(device), "fsdp2"), init_device_mesh(device, (2,))
    towers = torch.nn.Sequential(two_layers(device), two_layers(device)).requires_grad_(False)
    towers.forward = lambda x, both=True: towers[1](towers[0](x) if both else x)
    for unit in (towers[0], towers[1][0], towers[1][2], towers):
        fully_shard(unit, mesh=mesh, reshard_after_forward=unit is towers[0])
    votes, vote = [], _votes._all_vote_for
    _votes._all_vote_for = lambda *args: (votes.append(args[-2]), vote(*args))[1]
    towers(torch.eye(8, device=device))
    loss_of(model, 0, device).backward()
    if dist.get_rank() == 0:
        towers(torch.eye(8, device=device), both=False)
    dist.barrier()
    return votes


def _decode_on_one_rank_under_fsdp1(device):
    return _decode_on_one_rank(device, "fsdp1")


def _sample_on_one_rank_inside_a_summon(device):
    model, teacher = _wrap(two_layers(device), "fsdp1"), _wrap(two_layers(device).requires_grad_(False), "fsdp1-orig")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        outputs = outputs_of(teacher, device)
        loss_of(model, step, device).backward()
        optimizer.step()
        with FullyShardedDataParallel.summon_full_params(teacher, writeback=False):
            if step == 0 and dist.get_rank() == 0:
                outputs_of(teacher, device)
    return outputs.tolist()


def _generate_to_each_ranks_own_length(device):
    """Only the first token needs the unit that is resharded."""
    model = _wrap(_with_a_shortcut(device), "fsdp2")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(8):
        loss_of(model, step, device).backward()
        optimizer.step()
        outputs = outputs_of(model, device)
        with torch.no_grad():
            for _ in range(40 * dist.get_rank()):
                model(torch.ones(1, model[2].in_features, device=device))
    return outputs.tolist()


def _give_a_teacher_a_head(device):
    model, teacher = _wrap(two_layers(device), "fsdp2"), _wrap(two_layers(device).requires_grad_(False), "fsdp2")
    optimizer, outputs = torch.optim.SGD(model.parameters(), lr=0.5), []
    teacher.unshard()
    teacher[2].weight.fill_(1)
    for step in range(4):
        outputs.append(outputs_of(teacher, device).tolist())
        loss_of(model, step, device).backward()
        optimizer.step()
    return outputs


def _freeze_for_an_attack(device):
    model = _wrap(two_layers(device), "fsdp2")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        loss_of(model, step, device).backward()
        optimizer.step()
        optimizer.zero_grad()
        outputs_of(model, device)
        frozen = [each.requires_grad_(False) for each in model.parameters()]
        model(torch.eye(8, device=device).requires_grad_()).sum().backward()
        for each in frozen:
            each.requires_grad_(True)
    return outputs_of(model, device).tolist()


def _train_a_probe_in_a_second_stage(device):
    encoder, probe = (_wrap(two_layers(device), "fsdp1-orig") for _ in range(2))
    loss_of(encoder, 0, device).backward()
    encoder.requires_grad_(False)
    optimizer = torch.optim.SGD(probe.parameters(), lr=0.1)
    for _ in range(6):
        with recorded_collectives() as collectives:
            probe(encoder(torch.eye(8, device=device))).mean().backward()
            optimizer.step()
    return list(collectives)


def _update_the_copies_of_a_loaded_teacher(device, before_its_forward=False):
    model, teacher = _wrap(two_layers(device), "fsdp2"), _wrap(two_layers(device).requires_grad_(False), "fsdp2")
    optimizer, outputs = torch.optim.SGD(model.parameters(), lr=0.5), []

    @torch.no_grad()
    def update():
        for slow, fast in zip(teacher[2].parameters(), model[2].parameters(), strict=True):
            whole = fast.full_tensor()
            slow.lerp_(fast if before_its_forward and type(slow) is type(fast) else whole, 0.5)

    for step in range(6):
        if step == 2:
            teacher.load_state_dict(model.state_dict())
        for _ in range(2):
            if step >= 2 and before_its_forward:
                update()
            outputs += [outputs_of(teacher, device).tolist()] if step >= 2 else []
            loss_of(model, step, device).backward()
        optimizer.step()
        if step >= 2 and not before_its_forward:
            update()
    return outputs


def _update_a_teacher_in_each_micro_batch(device):
    return _update_the_copies_of_a_loaded_teacher(device, before_its_forward=True)


def _run_a_teacher_in_a_thread(device):
    """Its second forward begins before the student's backward on rank 0, and after it on rank 1."""
    model = _wrap(two_layers(device), "fsdp1")
    teacher = _wrap(two_layers(device).requires_grad_(False), "fsdp1", dist.new_group())
    with ThreadPoolExecutor(1) as pool:
        outputs = [pool.submit(outputs_of, teacher, device).result()]
        if dist.get_rank() == 0:
            second = pool.submit(outputs_of, teacher, device)
            time.sleep(0.5)
        loss_of(model, 0, device).backward()
        if dist.get_rank() == 1:
            second = pool.submit(outputs_of, teacher, device)
        return [each.tolist() for each in (*outputs, second.result())]


def _ask_a_teacher_for_its_dtype(device):
    model, teacher = _wrap(two_layers(device), "fsdp2"), _wrap(two_layers(device).requires_grad_(False), "fsdp2-bf16")
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.5), []
    for step in range(3):
        outputs_of(teacher, device)
        loss_of(model, step, device).backward()
        optimizer.step()
        seen.append(next(teacher[2].parameters()).dtype)
    return seen


def _update_the_copies(device):
    model, average = _wrap(two_layers(device), "fsdp2"), _wrap(two_layers(device).requires_grad_(False), "fsdp2")
    optimizer, outputs = torch.optim.SGD(model.parameters(), lr=0.5), []
    for step in range(4):
        outputs.append(outputs_of(average, device).tolist())
        loss_of(model, step, device).backward()
        optimizer.step()
        outputs_of(model, device)
        with torch.no_grad():
            for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
                slow.lerp_(fast, 0.5)
    return outputs


def _preview_on_one_rank(device):
    model, average = _wrap(two_layers(device), "fsdp2"), _wrap(two_layers(device).requires_grad_(False), "fsdp2")
    outputs = []
    for step in range(3):
        loss_of(model, step, device).backward()
        for unit in (average[0], average):
            unit.unshard()
        outputs += [outputs_of(average, device).tolist()] if dist.get_rank() == 0 else []
        for unit in (average[0], average):
            unit.reshard()
    return outputs


def _swap_an_average_in(device, wrapping):
    model = _wrap(two_layers(device), wrapping)
    parameters, outputs = list(model.parameters()), []
    optimizer = torch.optim.SGD(parameters, lr=0.5)
    for step in range(5):
        loss_of(model, step, device).backward()
        optimizer.step()
        optimizer.zero_grad()
        for each in parameters:
            each.data.mul_(0.5)
        outputs += [outputs_of(model, device) for _ in range(2)]
        for each in parameters:
            each.data.mul_(2)
    return outputs


def _swap_an_average_in_late(device, steps_between_evaluations, unshards=False):
    warnings, model = Warnings(), _wrap(two_layers(device), "fsdp2")
    parameters, outputs = list(model.parameters()), []
    optimizer = torch.optim.SGD(parameters, lr=0.01)
    for step in range(1, 161):
        loss_of(model, step, device).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % steps_between_evaluations == 0:
            scale = 2 if step > 100 else 1
            for each in parameters:
                each.data.div_(scale)
            if unshards:
                model.unshard()
            outputs.append(outputs_of(model, device))
            for each in parameters:
                each.data.mul_(scale)
    return outputs, warnings.text


def _evaluate_in_each_ranks_own_mode(device, wrapping, dummy, is_the_trained_model):
    """Rank 1 has no example for one batch, and makes a forward on a dummy, outside `no_grad`."""
    model, other = _wrap(two_layers(device), wrapping), _wrap(two_layers(device), wrapping)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for step in range(6):
        (loss := loss_of(model, step, device)).backward()
        optimizer.step()
        losses.append(loss.item())
        for batch in range(2 * (step % 2)):
            with torch.set_grad_enabled(dist.get_rank() == 1 and batch == dummy):
                (model if is_the_trained_model else other)(torch.eye(8, device=device))
    return losses


def _swap_a_head_with_one_output(device, changed_ranks=(0, 1), outputs=1):
    """Rank 1's shards of it are empty, and of the root it holds only frozen values."""
    warnings, model = Warnings(), two_layers(device)
    model[2] = torch.nn.Linear(model[2].in_features, outputs, device=device)
    for each in model[2].parameters():
        torch.nn.init.constant_(each, 0.5)
    model.frozen = torch.nn.Parameter(torch.ones(4, device=device), requires_grad=False)
    head = list(_wrap(model, "fsdp2")[2].parameters()) * (dist.get_rank() in changed_ranks)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(4):
        (loss := model(torch.eye(8, device=device)).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        for each in head:
            each.data.mul_(0.5)
        outputs_of(model, device)
        for each in head:
            each.data.mul_(2)
    return losses, warnings.text


def _edit_one_ranks_shard_after_each_evaluation(device):
    """The ranks take turns. One that waited for the other's vote would outlast the test."""
    warnings, model = Warnings(), _wrap(two_layers(device), "fsdp2")
    optimizer, bias = torch.optim.SGD(model.parameters(), lr=0.1), model[2].bias
    for step in range(4):
        loss_of(model, step, device).backward()
        optimizer.step()
        outputs_of(model, device)
        bias.data.add_(float(step % 2 == dist.get_rank()))
    return warnings.text


def _reads_of_the_shards(device, habit):
    model, reads = _wrap(two_layers(device), "fsdp2"), []
    optimizer, read = torch.optim.SGD(model.parameters(), lr=0.01), _kept_units.fingerprints_of
    _kept_units.fingerprints_of = lambda *args: (reads.append(step), read(*args))[1]
    for step in range(200):
        if "trains" in habit:
            loss_of(model, step, device).backward()
            optimizer.step()
        if "unshards" in habit:
            model.unshard()
        outputs_of(model, device)
        if "reshards" in habit:
            model.reshard()
    return set(reads)


def _a_frozen_encoder_that_runs_once_with_gradients_on(device):
    warnings, model = Warnings(), _wrap(two_layers(device), "fsdp1")
    options = {"device_id": next(model.parameters()).device, "sharding_strategy": ShardingStrategy.SHARD_GRAD_OP}
    encoder = FullyShardedDataParallel(two_layers(device).requires_grad_(False), use_orig_params=True, **options)
    encoder(torch.eye(8, device=device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(4):
        outputs_of(encoder, device)
        loss_of(model, step, device).backward()
        optimizer.step()
    return warnings.text


def _export_an_average_that_stays_gathered(device):
    warnings, average = Warnings(), _wrap(two_layers(device).requires_grad_(False), "fsdp1-grad-op")
    outputs_of(average, device)
    for each in average.parameters():
        each.data.mul_(2)
    average.state_dict()
    return warnings.text


class TestAverages:
    @pytest.mark.parametrize("wrapping", ["fsdp1", "fsdp1-orig", "fsdp2"])
    def test_an_average_that_is_swapped_in_for_each_evaluation(self, device, wrapping):
        (expected,) = stock(_swap_an_average_in, 1, device, wrapping)
        torch.testing.assert_close(patched(_swap_an_average_in, 2, device, wrapping)[0], expected)

    def test_a_swap_that_leaves_empty_shards_as_they_are(self, device):
        ((expected, _),) = stock(_swap_a_head_with_one_output, 1, device)
        for losses, warning in patched(_swap_a_head_with_one_output, 2, device):
            assert losses == pytest.approx(expected) and "old weights" not in warning

    def test_a_swap_that_changes_one_ranks_shard_is_warned_of(self, device):
        assert "old weights" in patched(_swap_a_head_with_one_output, 2, device, [0], 2)[0][1]

    def test_a_forward_waits_in_vain_only_for_its_first_unit(self, device):
        assert patched(_waits_for_a_tower_that_one_rank_runs, 2, device) == [[True, False], []]

    def test_a_rank_that_has_lost_a_vote_keeps_no_other_waiting(self, device):
        assert any("old weights" in each for each in patched(_edit_one_ranks_shard_after_each_evaluation, 2, device))

    @pytest.mark.parametrize("is_the_trained_model", [True, False])
    @pytest.mark.parametrize("dummy", [0, 1])
    @pytest.mark.parametrize("wrapping", ["fsdp1", "fsdp2"])
    def test_ranks_may_evaluate_in_different_grad_modes(self, device, wrapping, dummy, is_the_trained_model):
        job = _evaluate_in_each_ranks_own_mode, 2, device, wrapping, dummy, is_the_trained_model
        assert patched(*job) == stock(*job)

    @pytest.mark.parametrize(
        "habit", ["trains", "trains and unshards", "trains and reshards", "unshards", "unshards and reshards"]
    )
    def test_an_evaluation_in_every_step_is_rarely_looked_at(self, device, habit):
        steps, _ = patched(_reads_of_the_shards, 2, device, habit)
        assert steps and len(steps.intersection(range(100, 200))) <= 10

    def test_swaps_that_begin_late(self, device):
        ((expected, _),) = stock(_swap_an_average_in_late, 1, device, 32)
        outputs, warning = patched(_swap_an_average_in_late, 2, device, 32)[0]
        torch.testing.assert_close(outputs, expected)
        assert "old weights" not in warning

    def test_swaps_in_each_step_that_begin_late_are_warned_of(self, device):
        assert "old weights" in patched(_swap_an_average_in_late, 2, device, 1)[0][1]

    def test_a_swap_in_an_evaluation_that_the_script_has_gathered_is_warned_of(self, device):
        assert "old weights" in patched(_swap_an_average_in_late, 2, device, 32, True)[0][1]

    def test_a_frozen_encoder_hears_nothing(self, device):
        assert not any(patched(_a_frozen_encoder_that_runs_once_with_gradients_on, 2, device))

    def test_a_save_that_cannot_be_mended_is_warned_of(self, device):
        assert "old weights" in patched(_export_an_average_that_stays_gathered, 2, device)[0]

    @pytest.mark.parametrize("through_data", [False, True])
    @pytest.mark.parametrize(
        ("wrapping", "use"),
        [
            *((each, use) for each in ("fsdp1", "fsdp1-orig") for use in ("save", "summon", "save the best")),
            ("fsdp2", "unshard"),
        ],
    )
    def test_what_else_reads_an_average_gets_its_new_weights(self, device, wrapping, through_data, use):
        (expected,) = stock(_use_an_average, 1, device, wrapping, through_data, use)
        torch.testing.assert_close(patched(_use_an_average, 2, device, wrapping, through_data, use)[0], expected)

    @pytest.mark.parametrize(
        "job",
        [
            *(_toggle_a_generator, _toggle_a_generator_that_goes_first, _ask_a_teacher_for_its_dtype),
            *(_update_the_copies, _preview_on_one_rank, _save_inside_a_summon_for_rank_0),
            *(_validate_in_inference_mode, _freeze_for_an_attack, _train_a_probe_in_a_second_stage),
            *(_update_the_copies_of_a_loaded_teacher, _update_a_teacher_in_each_micro_batch),
            *(_clamp_in_inference_mode, _write_a_weight_after_each_evaluation, _give_a_teacher_a_head),
            *(_sample_on_one_rank_and_then_validate, _generate_to_each_ranks_own_length),
            *(_sample_on_one_rank_and_leave_the_root_gathered, _preview_a_part_on_one_rank),
            *(_decode_on_one_rank, _decode_on_one_rank_under_fsdp1, _sample_on_one_rank_inside_a_summon),
            *(_write_its_data_after_each_evaluation, _give_a_teacher_a_head_for_each_step),
        ],
    )
    def test_scripts_that_count_on_the_gathered_copies(self, device, job):
        assert patched(job, 2, device) == stock(job, 2, device)

    @pytest.mark.parametrize(
        ("wrapping", "habit"),
        [
            *(
                (each, habit)
                for each in ("fsdp1", "fsdp2")
                for habit in ("rank 0 counts FLOPs", *(f"rank 1 skips step {step}" for step in (1, 2, 3)))
            ),
            *(
                ("fsdp2", habit)
                for habit in ("load the student", "unshard", "rank 0 calls the head", "rank 0 logs a norm")
            ),
            ("fsdp1-orig", "rank 0 summons the root"),
            *(("fsdp2", f"{verb} the head") for verb in ("call", "read", "edit")),
            ("fsdp2-kept", "average the state"),
        ],
    )
    def test_a_teacher_that_was_right_is_left_alone(self, device, wrapping, habit):
        assert patched(_distil, 2, device, wrapping, habit) == stock(_distil, 2, device, wrapping, habit)

    def test_a_teacher_that_runs_beside_the_loop(self, device):
        assert patched(_run_a_teacher_in_a_thread, 2, device) == stock(_run_a_teacher_in_a_thread, 2, device)

    def test_optimizers_that_step_in_backward(self, device):
        assert patched(_step_in_backward, 2, device) == stock(_step_in_backward, 2, device)

    @pytest.mark.parametrize(
        ("wrapping", "how", "first_forward"),
        [
            *((each, "held", 0) for each in WRAPPINGS),
            *((each, how, 0) for each in ("fsdp1", "fsdp1-orig", "fsdp2") for how in ("foreach", "data")),
            *((each, "listed", 0) for each in ("fsdp1", "fsdp1-orig")),
            *(("fsdp2", how, first_forward) for how in ("foreach", "listed") for first_forward in (1, 2, 5)),
            *(("fsdp1-orig", how, 0) for how in ("bias alone", "new data")),
        ],
    )
    def test_an_average_is_that_of_one_process(self, device, wrapping, how, first_forward):
        (expected, *_), *_ = stock(_train_with_an_average, 1, device, wrapping, how, first_forward)
        for outputs, _, _, acted in patched(_train_with_an_average, 2, device, wrapping, how, first_forward):
            torch.testing.assert_close(outputs, expected)
            assert acted == {STALE}

    @pytest.mark.parametrize("wrapping", ["fsdp1", "fsdp2"])
    def test_a_teacher_that_runs_in_every_micro_batch(self, device, wrapping):
        (expected, *_), *_ = stock(_train_with_an_average, 1, device, wrapping, "data", 0, 3)
        torch.testing.assert_close(patched(_train_with_an_average, 2, device, wrapping, "data", 0, 3)[0][0], expected)

    @pytest.mark.parametrize("wrapping", WRAPPINGS)
    def test_a_frozen_model_is_not_gathered_again(self, device, wrapping):
        before, after = (
            launch(_train_with_an_average, 2, device, wrapping, "never", 0)[0] for launch in (stock, patched)
        )
        assert after[0].equal(before[0]) and after[1] == before[1] and not after[3]

    @pytest.mark.parametrize(("wrapping", "how"), [("fsdp1-grad-op", "data"), ("fsdp2-kept", "foreach")])
    def test_a_change_that_no_counter_shows_in_a_model_that_never_communicates(self, device, wrapping, how):
        assert "runs on its old weights" in patched(_train_with_an_average, 2, device, wrapping, how, 0)[0][2]

    @pytest.mark.parametrize("wrapping", ["fsdp1-grad-op", "fsdp2-kept"])
    def test_one_rank_may_run_a_frozen_model_that_stays_gathered(self, device, wrapping):
        before, after = (launch(_run_a_reference_alone, 2, device, wrapping) for launch in (stock, patched))
        assert after == before

    @pytest.mark.parametrize("wrapping", ["fsdp1-orig", "fsdp1-prefetch", "fsdp2"])
    @pytest.mark.parametrize("job", [_load_between_evaluations, _two_models_and_a_private_one])
    def test_jobs_that_were_right_are_left_alone(self, device, wrapping, job):
        assert patched(_and_what_fired, 2, device, job, wrapping) == [
            (each, {}) for each in stock(job, 2, device, wrapping)
        ]

    @pytest.mark.parametrize("wrapping", ["fsdp1", "fsdp1-orig", "fsdp2-kept"])
    def test_an_evaluation_between_backward_and_the_step(self, device, wrapping):
        (expected,) = stock(_evaluate_before_the_step, 1, device, wrapping)
        torch.testing.assert_close(patched(_evaluate_before_the_step, 2, device, wrapping)[0], expected)


class Lamb(torch.optim.SGD):
    """Only its name counts."""


def _step(device, wrapping, kind):
    warnings, model = Warnings(), _wrap(two_layers(device), wrapping)
    optimizer = kind(model.parameters(), lr=0.1)
    loss_of(model, 0, device).backward()
    optimizer.step()
    return warnings.text


class TestOptimizersByLayer:
    @pytest.mark.parametrize("wrapping", ["fsdp1", "fsdp1-orig", "fsdp1-grad-op"])
    def test_flat_shards_are_warned_of(self, device, wrapping):
        assert "Lamb works by layer or by matrix, but FSDP1" in patched(_step, 2, device, wrapping, Lamb)[0]

    @pytest.mark.parametrize(
        ("wrapping", "kind"), [("fsdp1-no-shard", Lamb), ("fsdp2", Lamb), ("fsdp1", torch.optim.AdamW)]
    )
    def test_whole_tensors_and_other_optimizers_are_not(self, device, wrapping, kind):
        assert "by layer" not in patched(_step, 2, device, wrapping, kind)[0]

    def test_which_names_are_known(self):
        known = [
            "Adafactor",
            "FusedLAMB",
            "LAMB8bit",
            "LARS",
            "MuonWithAdam",
            "AdamP",
            "GaLoreAdamW",
            "NovoGrad",
            "SOAP",
        ]
        others = ["AdamW", "PagedAdam", "LambdaSGD", "Lion", "SGD", "Prodigy", "ScalarSGD", "AdamPlus", "RMSprop"]
        assert [name for name in known + others if works_by_layer(type(name, (), {})())] == known


class TestCheckpointedDropout:
    @pytest.fixture(autouse=True)
    def _job(self):
        from safe_modules.fixes.fsdp.repro.accelerate import gradient_with_dropout

        self.job = gradient_with_dropout

    def test_the_gradient_is_that_without_checkpointing(self, device):
        assert patched(self.job, 2, device, True)[0].equal(stock(self.job, 2, device, False)[0])

    def test_a_model_that_draws_nothing_keeps_its_bits(self, device):
        gradient, acted = patched(_and_what_fired, 2, device, self.job, True, 0.0)[0]
        assert gradient.equal(stock(self.job, 2, device, True, 0.0)[0]) and not acted


def _and_what_fired(device, job, *args):
    return job(device, *args), fired()
