from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Hook
from safe_modules.engine.interventions import fire, warn

ID = "accelerate.seedable-rank-seeds"
_MODULE, _PENDING = "accelerate.data_loader", "_safe_modules_unshared_seed"
_PATIENCE_SECONDS = 60


def _prepare(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules._data import first_rank
    from safe_modules._data.randomness import seedable_sampler, shard_count

    loader = original(*args, **kwargs)
    if first_rank.has_peers() and shard_count(loader) > 1 and (sampler := seedable_sampler(loader)) is not None:
        # Stock lets one rank prepare a loader alone, so this must be no collective, and the others read it late.
        key = first_rank.next_key(f"seed/{len(sampler)}")
        first_rank.publish(key, str(int(sampler.initial_seed)).encode())
        vars(sampler)[_PENDING] = key, sampler.initial_seed
    return loader


def _iter(original: Callable[..., Any], sampler: Any, /) -> Any:
    from safe_modules._data import first_rank

    key, own = vars(sampler).pop(_PENDING, (None, None))
    if key and sampler.initial_seed == own and first_rank.has_peers():  # Otherwise a checkpoint has set it since.
        try:
            sampler.initial_seed = int(first_rank.fetch(key, _PATIENCE_SECONDS))
        except RuntimeError:
            warn(f"[{ID}] rank 0 has not prepared this loader, so the ranks' shards may overlap if their seeds differ")
        if sampler.initial_seed != own:
            fire(ID, f"shuffled with rank 0's seed {sampler.initial_seed}, rather than this rank's {own}")
    return original(sampler)


FIX = Fix(
    id=ID,
    symptom="With use_seedable_sampler and a seed per rank, each epoch repeats some examples and never shows others.",
    cause="Each rank cuts its share from a permutation that it draws from its own seed.",
    remedy="Shuffle with rank 0's seed, as the default sampler does.",
    affected="accelerate 1.7.0 to 1.16.0, at least",
    links=(),
    hooks=(Hook(_MODULE, "prepare_data_loader", _prepare), Hook(_MODULE, "SeedableRandomSampler.__iter__", _iter)),
)
