"""What the records of several subjects share: upstream's names, and the moments that they listen for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from safe_modules.engine.fix import Fix, Function, Hook, Moment, Names
from safe_modules.engine.registry import Registry

_C10D, _LOADERS, TRAINER = "torch.distributed.distributed_c10d", "accelerate.data_loader", "transformers.trainer"
DDP = "torch.nn.parallel.distributed"

ONLY_READS_A_NORM = 1e4
"""A clip with such a limit only reads a norm, which a script may do on one rank alone."""

UNTRACED = Names("torch", "_C._dynamo.eval_frame", "_FrameAction _FrameExecStrategy set_code_exec_strategy")
"""What `untraced` and `untraced_itself` rely on."""

READING_TENSORS = (
    Names("torch", "_C", "_DisableAutocast _functorch _get_tracing_state _len_torch_dispatch_stack"),
    Names("torch", "_C._functorch", "peek_interpreter_stack"),
    Names("torch.distributed.tensor", "DTensor", "_local_tensor"),
)
"""What `_probes.fingerprints` relies on."""

RANKS = (
    Names(_C10D, "", "_get_process_group_store _get_object_coll_device"),
    Names(_C10D, "ProcessGroup", "_get_backend _device_types"),
)
LOADERS = (
    Names(_LOADERS, "DataLoaderShard", "iteration skip_batches base_dataloader use_stateful_dataloader"),
    Names(_LOADERS, "DataLoaderDispatcher", "iteration skip_batches end_of_dataloader submesh_tp"),
    Names(_LOADERS, "BatchSamplerShard", "batch_sampler num_processes"),
    Names(_LOADERS, "SkipBatchSampler", "batch_sampler skip_batches"),
    Names(_LOADERS, "IterableDatasetShard", "dataset"),
    Names(_LOADERS, "SeedableRandomSampler", "initial_seed"),
)
PASSES = (
    *LOADERS,
    Names("torch.utils.data.dataloader", "DataLoader", "_iterator"),
    Names("torch.utils.data.dataloader", "_SingleProcessDataLoaderIter", "_dataset_fetcher"),
    Names("torch.utils.data.dataloader", "_MultiProcessingDataLoaderIter", "_try_put_index"),
    Names("torchdata.stateful_dataloader.stateful_dataloader", "StatefulDataLoader", "_initial_iter_for_state_dict"),
    Names("torchdata.stateful_dataloader.stateful_dataloader", "_StatefulBaseDataLoaderIter", "_finished"),
    Names("torch", "autograd", "_get_sequence_nr"),
)
ITEM_COUNT = (
    Names(TRAINER, "Trainer", "model_accepts_loss_kwargs compute_loss_func"),
    Names(TRAINER, "Trainer", "_get_num_items_in_batch current_gradient_accumulation_steps?", new_in="4.57"),
    Names("torch._guards", "CompileContext", "try_get"),
    Names("torch", "_C", "DisableTorchFunctionSubclass"),
)


def _after_init(listener: Callable[[Any], None], original: Any, built: Any, /, *args: Any, **kwargs: Any) -> None:
    original(built, *args, **kwargs)
    listener(built)


accelerator_is_created = Moment((Hook("accelerate.accelerator", "Accelerator.__init__", _after_init),))
"""`listener(accelerator)`."""

trainer_is_created = Moment((Hook(TRAINER, "Trainer.__init__", _after_init),))
"""`listener(trainer)`."""


def _before_load(
    listener: Callable[[Any, str | None], None],
    original: Any,
    trainer: Any,
    /,
    checkpoint: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    listener(trainer, checkpoint)
    return original(trainer, checkpoint, *args, **kwargs)


trainer_resumes = Moment(
    (Hook(TRAINER, "Trainer._load_optimizer_and_scheduler", _before_load, ("self", "checkpoint")),)
)
"""`listener(trainer, checkpoint)`, once the model is wrapped. Some releases also pass `None`, in a new run."""


def ranks_of_accelerator(accelerator: Any) -> Any:
    from safe_modules._runtime.ranks import Ranks

    return Ranks.of_job(accelerator.process_index, accelerator.num_processes)


def ranks_of_trainer(arguments: Any) -> Any:
    from safe_modules._runtime.ranks import Ranks

    return Ranks.of_job(arguments.process_index, arguments.world_size)


def active_fixes() -> list[str]:
    return [entry.id for entry in Registry.main.status() if entry.state == "active"]


def works_by_layer(optimizer: Any) -> str | None:
    """The name of its class, if that is a known one whose update of a value depends on the rest of its tensor.

    DeepSpeed's Muon and Distributed Shampoo know of shards, and put their matrices together.
    """
    import re

    words = (
        "adafactor lamb lars larc muon shampoo soap novograd came sm3 adamp sgdp kron psgd galore apollo stableadamw"
    )
    inner = getattr(optimizer, "base_optimizer", None) or getattr(optimizer, "optimizer", None)
    for kind in (*type(optimizer).__mro__, *type(inner).__mro__):
        if kind.__module__.startswith(("deepspeed.runtime.zero.muon", "distributed_shampoo")):
            return None
        pieces = [each.lower() for each in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", kind.__name__)]
        runs = {"".join(pieces[start:stop]) for stop in range(len(pieces) + 1) for start in range(stop)}
        if not runs.isdisjoint(words.split()):
            return kind.__name__
    return None


def at_steps(fix: Fix, when: Literal["pre", "post"]) -> Callable[[Function], Function]:
    """Decorates a `listener(optimizer, args, kwargs)` for the steps of all optimizers, except compiled ones."""
    return fix.hears(Names("torch.optim.optimizer", "", f"register_optimizer_step_{when}_hook"))
