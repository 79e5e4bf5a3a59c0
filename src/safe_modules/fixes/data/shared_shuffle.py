"""Ranks that each take their share of one shuffle, but draw it from different seeds."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import Fix, arguments_of
from safe_modules.fixes._shared import LOADERS, RANKS, at_steps, ranks_of_trainer, trainer_is_created, trainer_resumes

_MODULE = "accelerate.data_loader"
_STEPS_TO_MEET = 3
"""By then the ranks have averaged gradients, so each has begun its pass."""

SEEDABLE = Fix(
    id="accelerate.seedable-rank-seeds",
    kinds=("repairs", "warns"),
    added_in="0.1.0",
    changes_results=True,
    symptom="With use_seedable_sampler and a seed per rank, each epoch repeats some examples and never shows others.",
    cause="Each rank cuts its share from a permutation that it draws from its own seed.",
    remedy="Shuffle with the seed that set_seed(device_specific=True) was given. Warn of seeds that differ otherwise.",
    relies_on=(*RANKS, *LOADERS),
)

_base_seeds: dict[int, int] = {}
"""By this rank's own seed, what `set_seed` made it from."""
_is_shared: Slot[bool] = Slot("is_shared")
_steps_until_comparison: list[int] = []


@SEEDABLE.wraps(_MODULE, "prepare_data_loader")
def _prepare(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules._runtime.ranks import Ranks
    from safe_modules.fixes.data._loaders import seedable_sampler, shard_count

    loader, call = original(*args, **kwargs), arguments_of(original, *args, **kwargs)
    # Without a mesh, fewer shares than ranks mean groups that we do not know, such as the members of an ensemble.
    is_known = call.get("torch_device_mesh") is not None or shard_count(loader) == Ranks.of().size
    if shard_count(loader) > 1 and is_known and (sampler := seedable_sampler(loader)) is not None:
        _is_shared.set(sampler, True)
        own = sampler.initial_seed
        if call.get("data_seed") is None and (base := _base_seeds.get(own, own)) != own:
            sampler.initial_seed = base
            SEEDABLE.repaired(
                f"shuffled a loader with the ranks' common seed {base}, rather than this rank's {own}, so that an "
                "epoch has every example once"
            )
    return loader


@SEEDABLE.wraps("accelerate.utils.random", "set_seed", "seed", "device_specific")
def _set_seed(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result, call = original(*args, **kwargs), arguments_of(original, *args, **kwargs)
    _base_seeds.clear()
    if call.get("device_specific"):
        _base_seeds[sys.modules["torch"].initial_seed()] = int(call["seed"])
    return result


@SEEDABLE.wraps(_MODULE, "SeedableRandomSampler.__iter__")
def _iter_seedable(original: Callable[..., Any], sampler: Any, /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules._runtime.ranks import Ranks
    from safe_modules.fixes.data import _shared_shuffle

    if _is_shared.pop(sampler) and (ranks := Ranks.of()).has_peers:
        with contextlib.suppress(sys.modules["torch.distributed"].DistError):  # The store's host may have exited.
            if ranks.store is not None and _shared_shuffle.publish(ranks, int(sampler.initial_seed)):
                _steps_until_comparison[:] = [_STEPS_TO_MEET]
    return original(sampler, *args, **kwargs)


@at_steps(SEEDABLE, "post")
def _count_step(*_: Any) -> None:
    if _steps_until_comparison:
        _steps_until_comparison[0] -= 1
        if not _steps_until_comparison[0]:
            _compare_seeds()


@SEEDABLE.wraps(_MODULE, "DataLoaderStateMixin.end")
def _end(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    if _steps_until_comparison:
        _compare_seeds()


def _compare_seeds() -> None:
    from safe_modules._runtime.ranks import Ranks
    from safe_modules.fixes.data import _shared_shuffle

    _steps_until_comparison.clear()
    with contextlib.suppress(sys.modules["torch.distributed"].DistError):
        if (ranks := Ranks.of()).store is not None and _shared_shuffle.next_rank_differs(ranks):
            SEEDABLE.warn(
                "the ranks' seedable samplers have different seeds, so each epoch repeats some examples and misses "
                "others. Give all ranks one data_seed, or seed them with set_seed(seed, device_specific=True)."
            )


GROUPED = Fix(
    id="transformers.length-grouped-epochs",
    kinds=("repairs", "refuses", "warns"),
    added_in="0.1.0",
    changes_results=True,
    symptom="With length grouping, an epoch repeats some examples and never shows others, or does so after a resume.",
    cause="The sampler shuffles with the global generator, which drifts apart between ranks and is not rewound.",
    remedy="Use rank 0's shuffle on every rank, and keep it in the checkpoint.",
    links=("https://github.com/huggingface/transformers/pull/48025",),
    relies_on=(*RANKS, *LOADERS),
    acts_together=True,
)

_shuffles: Slot[Any] = Slot("shuffle")
_resumed_from: Slot[str | None] = Slot("grouping_checkpoint")
_trainers: Slot[weakref.ref[Any]] = Slot("trainer")


def _sampler(loader: Any) -> Any:
    from transformers.trainer_pt_utils import LengthGroupedSampler

    from safe_modules.fixes.data._loaders import is_prepared, samplers

    if not is_prepared(loader):  # The program shards its data itself, and each rank may shuffle its own.
        return None
    return next((sampler for sampler in samplers(loader) if isinstance(sampler, LengthGroupedSampler)), None)


def _sharing(loader: Any, arguments: Any, handler: Any) -> Any:
    """The ranks that cut their shares from one shuffle. A dispatcher's is drawn by rank 0 alone."""
    from safe_modules.fixes.data._loaders import shard_count

    ranks, trainer = ranks_of_trainer(arguments), _trainers.get(handler)
    # Building either of these wrappers is a collective.
    wrapper = getattr(trainer and trainer(), "model_wrapped", None)
    have_met = type(wrapper).__name__ in ("DistributedDataParallel", "DeepSpeedEngine")
    return ranks if shard_count(loader) > 1 and ranks.all_have(GROUPED.id, have_met=have_met) else ranks.alone()


@GROUPED.on(trainer_resumes)
def _resume(trainer: Any, checkpoint: str | None) -> None:
    _resumed_from.set(trainer.callback_handler, checkpoint)


@GROUPED.on(trainer_is_created)
def _announce(trainer: Any) -> None:
    _trainers.set(trainer.callback_handler, weakref.ref(trainer))
    ranks_of_trainer(trainer.args).announce(GROUPED.id)


@GROUPED.wraps("transformers.trainer_callback", "CallbackHandler.on_epoch_begin", "self", "args", "state")
def _on_epoch_begin(
    original: Callable[..., Any], handler: Any, /, args: Any, state: Any, *more: Any, **kwargs: Any
) -> Any:
    checkpoint = _resumed_from.pop(handler)
    if (sampler := _sampler(handler.train_dataloader)) is None:
        return original(handler, args, state, *more, **kwargs)
    from safe_modules.fixes.data import _shared_shuffle

    control, saved = original(handler, args, state, *more, **kwargs), None
    if checkpoint and state.epoch and state.epoch % 1 and not args.ignore_data_skip:
        saved = _shared_shuffle.read(checkpoint)
        if saved is None and state.epoch > 1 and args.process_index == 0:
            GROUPED.warn(
                f"{checkpoint} does not hold its epoch's shuffle, so that epoch repeats and misses examples. "
                "Later epochs and checkpoints are not affected."
            )
    # After the callbacks, so that the next pass is Trainer's own, which every rank makes.
    ranks = _sharing(handler.train_dataloader, args, handler)
    _shuffles.set(sampler, _shared_shuffle.Shuffle(saved, ranks))
    return control


@GROUPED.wraps("transformers.trainer", "Trainer.evaluation_loop", "self", "dataloader")
def _evaluation_loop(original: Callable[..., Any], trainer: Any, /, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    from safe_modules.fixes.data import _shared_shuffle

    sampler = _sampler(dataloader)
    if sampler is not None and sampler.generator is None:  # transformers 5 seeds this one.
        ranks = _sharing(dataloader, trainer.args, trainer.callback_handler)
        _shuffles.set(sampler, _shared_shuffle.Shuffle(None, ranks))
    return original(trainer, dataloader, *args, **kwargs)


@GROUPED.wraps("transformers.trainer_pt_utils", "LengthGroupedSampler.__iter__")
def _iter_grouped(original: Callable[..., Any], sampler: Any, /, *args: Any, **kwargs: Any) -> Any:
    shuffle = _shuffles.get(sampler)
    if shuffle is None or shuffle.is_drawn:
        return original(sampler, *args, **kwargs)
    indices = shuffle.draw(sampler, lambda sampler: original(sampler, *args, **kwargs))
    if shuffle.was_replaced:
        GROUPED.repaired(
            "grouped this epoch by length with rank 0's or the checkpoint's shuffle, so it has every example once"
        )
    return indices


@GROUPED.wraps("transformers.trainer", "Trainer._save_rng_state", "self", "output_dir")
def _save_rng_state(original: Callable[..., Any], trainer: Any, /, output_dir: str, *args: Any, **kwargs: Any) -> Any:
    shuffle = _shuffles.get(_sampler(trainer.callback_handler.train_dataloader))
    if shuffle and trainer.args.should_save:
        from safe_modules.fixes.data import _shared_shuffle

        _shared_shuffle.save(shuffle, output_dir)
    return original(trainer, output_dir, *args, **kwargs)
