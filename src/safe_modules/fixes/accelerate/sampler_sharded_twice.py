from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix
from safe_modules.fixes._shared import (
    LOADERS,
)

FIX = Fix(
    id="accelerate.sampler-sharded-twice",
    kinds=("warns",),
    added_in="0.1.0",
    symptom="A prepared loader that has a DistributedSampler shows only a fraction of the data in each epoch.",
    cause="The sampler takes one rank's share, and accelerate then takes one rank's share of that.",
    remedy="Warn once. A repair would change the loader's length, on which the program's schedule may be built.",
    affected="accelerate 1.7.0 to 1.16.0, at least",
    links=("https://github.com/huggingface/accelerate/issues/3520",),
    relies_on=LOADERS,
)


@FIX.wraps("accelerate.data_loader", "prepare_data_loader")
def _prepare(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from torch.utils.data import DistributedSampler

    from safe_modules._data.loaders import is_dispatcher, samplers, shard_count

    loader = original(*args, **kwargs)
    replicas = next((part.num_replicas for part in samplers(loader) if isinstance(part, DistributedSampler)), 1)
    if replicas > 1 and (shard_count(loader) > 1 or is_dispatcher(loader)):
        FIX.warn(
            f"this loader's DistributedSampler takes 1/{replicas} of the data, and prepare() shards that again, so an "
            "epoch misses the rest. Drop the sampler and pass shuffle=True, or do not prepare the loader.",
            topic="sharded twice",
        )
    return loader
