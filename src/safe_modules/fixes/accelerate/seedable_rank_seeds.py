from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import BugReport, Fix, arguments_of
from safe_modules.fixes._shared import (
    LOADERS,
    RANKS,
    accelerator_is_created,
    ranks_of_accelerator,
)

_MODULE = "accelerate.data_loader"

FIX = Fix(
    id="accelerate.seedable-rank-seeds",
    kinds=("repairs", "warns"),
    added_in="0.1.0",
    changes_results=True,
    symptom="With use_seedable_sampler and a seed per rank, each epoch repeats some examples and never shows others.",
    cause="Each rank cuts its share from a permutation that it draws from its own seed.",
    remedy="Shuffle with rank 0's seed, as the default sampler does.",
    affected="accelerate 1.7.0 to 1.16.0, at least",
    relies_on=(*RANKS, *LOADERS),
    no_diff_because="A broadcast would hang scripts that read a loader on one rank, so upstream has to choose a way.",
    bug_report=BugReport(
        title="With use_seedable_sampler and a seed for each rank, an epoch misses examples",
        proposal=(
            "Give every rank's sampler the main process's seed. A broadcast when the loader is prepared or iterated "
            "would do, but would hang scripts in which one rank looks at a loader alone, which work today. A way "
            "with no collective is to require data_seed on several processes, or to have "
            "set_seed(device_specific=True) keep its base seed for the sampler."
        ),
    ),
)

_seeds: Slot[Any] = Slot("seed")


@FIX.wraps(_MODULE, "prepare_data_loader")
def _prepare(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules._data.randomness import seedable_sampler, shard_count
    from safe_modules._data.seeds import note_loader
    from safe_modules._runtime.ranks import Ranks

    loader, ranks = original(*args, **kwargs), Ranks.of()
    # Without a mesh, fewer shares than ranks mean groups that we do not know, such as the members of an ensemble.
    has_mesh = arguments_of(original, *args, **kwargs).get("torch_device_mesh") is not None
    is_shared = shard_count(loader) > 1 and (has_mesh or shard_count(loader) == ranks.size)
    if is_shared and (sampler := seedable_sampler(loader)) is not None and ranks.store is not None:
        _seeds.set(sampler, note_loader(ranks, sampler, FIX))
    return loader


@FIX.wraps(_MODULE, "SeedableRandomSampler.__iter__")
def _iter(original: Callable[..., Any], sampler: Any, /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules._runtime.ranks import Ranks

    seed = _seeds.pop(sampler)
    # A checkpoint or the program may have set the seed since, or the group may be gone.
    if seed and sampler.initial_seed == seed.own and (ranks := Ranks.of()).store is not None:
        sampler.initial_seed = seed.agreed(ranks, FIX)
        if sampler.initial_seed != seed.own:
            FIX.repaired(
                f"shuffled a loader with the ranks' common seed {sampler.initial_seed}, rather than this rank's "
                f"{seed.own}, so that an epoch has every example once"
            )
    return original(sampler, *args, **kwargs)


@FIX.on(accelerator_is_created)
def _count_this_life(accelerator: Any) -> None:
    from safe_modules._data.seeds import life_of

    if (ranks := ranks_of_accelerator(accelerator)).store is not None:
        life_of(ranks)
