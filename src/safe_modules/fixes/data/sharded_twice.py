"""Data that the script has divided among the ranks, and that `prepare` divides again."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import LOADERS

SAMPLER = Fix(
    id="accelerate.sampler-sharded-twice",
    kinds=("warns",),
    added_in="0.1.0",
    symptom="A prepared loader that has a DistributedSampler shows only a fraction of the data in each epoch.",
    cause="The sampler takes one rank's share, and accelerate then takes one rank's share of that.",
    remedy="Warn once. A repair would change the loader's length, on which the program's schedule may be built.",
    links=("https://github.com/huggingface/accelerate/issues/3520",),
    relies_on=LOADERS,
)


@SAMPLER.wraps("accelerate.data_loader", "prepare_data_loader")
def _prepare_with_a_sampler(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules.fixes.data._loaders import shares_of_its_own_sampler

    if (replicas := shares_of_its_own_sampler(loader := original(*args, **kwargs))) > 1:
        SAMPLER.warn(
            f"this loader's DistributedSampler takes 1/{replicas} of the data, and prepare() shards that again, so an "
            "epoch misses the rest. Drop the sampler and pass shuffle=True, or do not prepare the loader.",
            topic="sharded twice",
        )
    return loader


STREAM = Fix(
    id="accelerate.stream-split-twice",
    kinds=("warns",),
    added_in="0.2.0",
    symptom="Of a stream that split_dataset_by_node has divided, only one rank's worth is trained on, with no error.",
    cause="A prepared loader reads a stream on rank 0 alone and deals its batches out, or divides each share again.",
    remedy="Warn when such a loader is prepared. Shares may differ in length, so reading each could hang.",
    links=(
        "https://github.com/huggingface/accelerate/issues/3547",
        "https://github.com/huggingface/datasets/issues/5360",
    ),
    relies_on=(Names("datasets.iterable_dataset", "IterableDataset", "_distributed"),),
)


@STREAM.wraps("accelerate.accelerator", "Accelerator.prepare_data_loader", "self", "data_loader")
def _prepare_a_stream(
    original: Callable[..., Any], accelerator: Any, /, data_loader: Any, *args: Any, **kwargs: Any
) -> Any:
    prepared = original(accelerator, data_loader, *args, **kwargs)
    streams = sys.modules.get("datasets.iterable_dataset")
    dataset: Any = getattr(data_loader, "dataset", None)
    if prepared is not data_loader and accelerator.num_processes > 1 and streams:
        split = dataset._distributed if isinstance(dataset, streams.IterableDataset) else None
        if split is not None and split.world_size > 1:
            STREAM.warn(
                f"split_dataset_by_node has divided this stream into {split.world_size} shares, and accelerate divides "
                f"it again, so only 1/{split.world_size} of it is seen. Unless that is meant, leave the split to "
                "accelerate or Trainer, or do not prepare this loader."
            )
    return prepared
