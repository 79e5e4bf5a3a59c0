"""FSDP1, FSDP2 and torch's own tensor parallelism."""

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from check.programs import kit
from check.programs.kit import adam, batches, classifier, finds, healthy, rank, train


def fsdp1(model, **options):
    return fsdp.FullyShardedDataParallel(model, device_id=kit.here(), **options)


def fsdp2(*modules, **options):
    mesh = options.pop("mesh", None) or init_device_mesh(kit.device, (2,))
    return [fsdp.fully_shard(module, mesh=mesh, **options) for module in modules][-1]


def accumulate(model, keeps_local):
    optimizer = adam(model)
    for index, (features, labels) in enumerate(batches()):
        with keeps_local(index % 2 == 0):
            (cross_entropy(model(features).float(), labels) / 2).backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                model(features)


def fsdp1_accumulating(**options):
    model = classifier(0.1)
    model[3] = fsdp1(checkpoint_wrapper(model[3]), **options)
    model = fsdp1(model, **options)
    accumulate(model, lambda is_local: model.no_sync() if is_local else torch.enable_grad())


@healthy()
def fsdp2_clips_bfloat16_by_value():
    model = fsdp2(nn.Sequential(nn.Linear(6, 128), nn.ReLU(), nn.Linear(128, 3)).bfloat16())
    data = ((features.bfloat16(), labels) for features, labels in batches(10))
    train(model, data=data, before_step=lambda: nn.utils.clip_grad_value_(model.parameters(), 0.1, foreach=False))


@healthy(gradients="verified: 6 parameters", on_devices=True)
def fsdp1_flat_parameters():
    fsdp1_accumulating()


@healthy(gradients="verified: 6 parameters")
def fsdp1_original_parameters_in_bfloat16():
    precision, strategy = fsdp.MixedPrecision(torch.bfloat16), fsdp.ShardingStrategy.SHARD_GRAD_OP
    fsdp1_accumulating(use_orig_params=True, mixed_precision=precision, sharding_strategy=strategy)


@healthy(replicas="verified")
def fsdp1_without_shards():
    fsdp1_accumulating(sharding_strategy=fsdp.ShardingStrategy.NO_SHARD)


@healthy(gradients="verified: 6 parameters", on_devices=True)
def fsdp2_in_bfloat16():
    model = classifier(0.1)
    fsdp2(model[3], model[5], model, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    accumulate(model, lambda is_local: model.set_requires_gradient_sync(not is_local) or torch.enable_grad())


def split(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "3": RowwiseParallel()})


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, foreach=False)


@healthy(replicas="verified", data="verified: tensor-parallel ranks had the same inputs", on_devices=True)
def tensor_parallel():
    model = split(classifier(), init_device_mesh(kit.device, (2,)))
    train(model, sgd(model), DataLoader(kit.examples(), 4))


@healthy(options={"ranks": 4}, replicas="verified", data="verified: differ between 2 ranks")
def fsdp2_over_tensor_parallelism():
    mesh = init_device_mesh(kit.device, (2, 2), mesh_dim_names=("data", "model"))
    model = fsdp2(split(classifier(), mesh["model"]), mesh=mesh["data"])
    train(model, sgd(model), list(DataLoader(kit.examples(), 3))[mesh["data"].get_local_rank() :: 2])


@finds(data="wrong: one tensor-parallel group had different inputs", replicas="wrong")
def tensor_parallel_ranks_split_the_data():
    model = split(classifier(), init_device_mesh(kit.device, (2,)))
    train(model, sgd(model))


@finds(gradients="wrong: the gradient of 5.", replicas="note", on_devices=True)
def fsdp2_leaves_the_root_out():
    model = classifier()
    fsdp2(model[0], model[3])
    train(model, sgd(model))


@finds(gradients="wrong: were scaled by", updates="wrong: where one process would leave 0.01")
def fsdp1_clips_each_shard_alone():
    train(model := fsdp1(classifier()), before_step=lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.01))


@finds(optimizer="wrong: used the gradient of")
def fsdp1_never_clears():
    optimizer = adam(model := fsdp1(classifier(), use_orig_params=True))
    optimizer.zero_grad = lambda: None
    train(model, optimizer)


@finds(replicas="wrong: from the start")
def replicas_of_fsdp2_have_seeds_of_their_own():
    torch.manual_seed(rank())
    train(fsdp2(classifier(), mesh=init_device_mesh(kit.device, (2, 1), mesh_dim_names=("copies", "shards"))))


@finds(
    optimizer="wrong: 6 tensors that the model no longer has",
    learning="wrong",
    cured_by="torch.optimizer-before-sharding",
)
def optimizer_before_sharding():
    optimizer = adam(model := classifier())
    train(fsdp2(model), optimizer)


if __name__ == "__main__":
    kit.main(globals())
