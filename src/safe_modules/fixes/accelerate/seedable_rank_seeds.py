from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import BugReport, Fix, arguments_of
from safe_modules.fixes._shared import LOADERS, RANKS
from safe_modules.fixes.torch import at_steps

_MODULE = "accelerate.data_loader"
_STEPS_TO_MEET = 3
"""By then the ranks have averaged gradients, so each has begun its pass."""

FIX = Fix(
    id="accelerate.seedable-rank-seeds",
    kinds=("repairs", "warns"),
    added_in="0.1.0",
    changes_results=True,
    symptom="With use_seedable_sampler and a seed per rank, each epoch repeats some examples and never shows others.",
    cause="Each rank cuts its share from a permutation that it draws from its own seed.",
    remedy="Shuffle with the seed that set_seed(device_specific=True) was given. Warn of seeds that differ otherwise.",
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

_base_seeds: dict[int, int] = {}
"""By this rank's own seed, what `set_seed` made it from."""
_is_shared: Slot[bool] = Slot("is_shared")
_steps_until_comparison: list[int] = []


@FIX.wraps(_MODULE, "prepare_data_loader")
def _prepare(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules._data.loaders import seedable_sampler, shard_count
    from safe_modules._runtime.ranks import Ranks

    loader, call = original(*args, **kwargs), arguments_of(original, *args, **kwargs)
    # Without a mesh, fewer shares than ranks mean groups that we do not know, such as the members of an ensemble.
    is_known = call.get("torch_device_mesh") is not None or shard_count(loader) == Ranks.of().size
    if shard_count(loader) > 1 and is_known and (sampler := seedable_sampler(loader)) is not None:
        _is_shared.set(sampler, True)
        own = sampler.initial_seed
        if call.get("data_seed") is None and (base := _base_seeds.get(own, own)) != own:
            sampler.initial_seed = base
            FIX.repaired(
                f"shuffled a loader with the ranks' common seed {base}, rather than this rank's {own}, so that an "
                "epoch has every example once"
            )
    return loader


@FIX.wraps("accelerate.utils.random", "set_seed", "seed", "device_specific")
def _set_seed(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result, call = original(*args, **kwargs), arguments_of(original, *args, **kwargs)
    _base_seeds.clear()
    if call.get("device_specific"):
        _base_seeds[sys.modules["torch"].initial_seed()] = int(call["seed"])
    return result


@FIX.wraps(_MODULE, "SeedableRandomSampler.__iter__")
def _iter(original: Callable[..., Any], sampler: Any, /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules._data import seeds
    from safe_modules._runtime.ranks import Ranks

    if _is_shared.pop(sampler) and (ranks := Ranks.of()).has_peers:
        with contextlib.suppress(sys.modules["torch.distributed"].DistError):  # The store's host may have exited.
            if ranks.store is not None and seeds.publish(ranks, int(sampler.initial_seed)):
                _steps_until_comparison[:] = [_STEPS_TO_MEET]
    return original(sampler, *args, **kwargs)


@at_steps(FIX, "post")
def _count_step(*_: Any) -> None:
    if _steps_until_comparison:
        _steps_until_comparison[0] -= 1
        if not _steps_until_comparison[0]:
            _compare_seeds()


@FIX.wraps(_MODULE, "DataLoaderStateMixin.end")
def _end(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    if _steps_until_comparison:
        _compare_seeds()


def _compare_seeds() -> None:
    from safe_modules._data import seeds
    from safe_modules._runtime.ranks import Ranks

    _steps_until_comparison.clear()
    with contextlib.suppress(sys.modules["torch.distributed"].DistError):
        if (ranks := Ranks.of()).store is not None and seeds.next_rank_differs(ranks):
            FIX.warn(
                "the ranks' seedable samplers have different seeds, so each epoch repeats some examples and misses "
                "others. Give all ranks one data_seed, or seed them with set_seed(seed, device_specific=True)."
            )
