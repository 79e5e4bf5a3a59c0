"""Everything that the observer wraps in the libraries, and the little that it changes about how far a job gets."""

from __future__ import annotations

import collections
import contextlib
import multiprocessing
import os
import random
import sys
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from safe_modules._check.observer.channel import Channel
from safe_modules._check.observer.saves import Saves
from safe_modules._check.records import INEXACT_RESUME, REAPER_VARIABLE, Sent
from safe_modules._runtime import job
from safe_modules._runtime.events import users_line
from safe_modules.engine.fix import arguments_of
from safe_modules.engine.imports import ImportWatcher, has_run
from safe_modules.engine.site import wrap_for_good
from safe_modules.engine.upstream import Missing

if TYPE_CHECKING:
    from safe_modules._check.observer.recorder import Recorder

_CUT_AFTER = 2
_NEAR_STEPS = 6
"""Trainer is asked to save only if it would not within this many steps."""

_after_import: dict[str, list[Callable[[Any], None]]] = collections.defaultdict(list)
_channel: Channel
_saves: Saves
_recorder: Recorder


def install(channel: Channel) -> None:
    global _channel, _saves
    _channel, _saves = channel, Saves(channel)
    watcher = ImportWatcher(lambda name: _imported(watcher, name))
    for name in list(_after_import):
        if has_run(name, None):
            _imported(watcher, name)
    watcher.watch(set(_after_import))


def _imported(watcher: ImportWatcher, name: str) -> None:
    for action in _after_import.pop(name, ()):
        try:
            action(sys.modules[name])
        except (AttributeError, Missing) as error:
            _channel.note(f"unknown release: {error}")
    watcher.watch(set(_after_import))


def _on_import(module: str) -> Callable[[Callable[[Any], None]], None]:
    return _after_import[module].append


def _wraps(module: str, target: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The wrapper is called with the original first."""

    def register(wrapper: Callable[..., Any]) -> Callable[..., Any]:
        _after_import[module].append(lambda found: _wrap(found, target, wrapper))
        return wrapper

    return register


def _wrap(module: Any, target: str, wrapper: Callable[..., Any]) -> None:
    def observed(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if _channel.is_a_ranks_fork else wrapper(original, *args, **kwargs)

    wrap_for_good(module.__name__, target, observed)


def _noting(fact: str, module: str, target: str) -> None:
    @_wraps(module, target)
    def wrapper(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        _channel.note(fact)
        return original(*args, **kwargs)


def _seed() -> int | None:
    """For generators that the script may leave unseeded: alike in the runs that are compared, and each rank's own."""
    name, rank = multiprocessing.current_process().name, job.place().rank
    if rank is None and name == "MainProcess" and str(os.getppid()) != os.environ.get(REAPER_VARIABLE):
        return None  # It may be a rank that cannot be told from its peers.
    return zlib.crc32(f"{_channel.orders.seed} {rank} {name}".encode())


@_on_import("torch")
def _start_recording(torch: Any) -> None:
    from safe_modules._check.observer.recorder import Recorder

    global _recorder
    if (seed := _seed()) is not None:
        random.seed(seed)
        torch.manual_seed(seed)
    _recorder = Recorder(_channel, _saves, seed)
    _recorder.install()


@_on_import("numpy.random")
def _seed_numpy(numpy_random: Any) -> None:
    if (seed := _seed()) is not None:
        numpy_random.seed(seed)


@_wraps("torch.distributed.distributed_c10d", "_update_default_pg")
def _group_made(original: Any, /, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    _channel.open()


@_wraps("torch.nn.parallel.distributed", "DistributedDataParallel.__init__")
@_wraps("deepspeed.runtime.engine", "DeepSpeedEngine.__init__")
def _wrapper_built(original: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
    """A wrapper that the script then bypasses is never called."""
    original(wrapper, *args, **kwargs)
    with _channel.containing("steps"):
        _recorder.models.add(wrapper)


@_wraps("torch.distributed.fsdp._fully_shard._fully_shard", "fully_shard")
def _fully_shard(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    _recorder.models.left_to_the_script.update(dict.fromkeys(kwargs.get("ignored_params") or ()))
    return original(*args, **kwargs)


@_wraps("torch.optim.optimizer", "Optimizer._patch_step_function")
def _optimizer_built(original: Any, optimizer: Any, /) -> None:
    original(optimizer)
    _recorder.optimizers.setdefault(optimizer, None)


@_wraps("deepspeed.runtime.engine", "DeepSpeedEngine._take_model_step")
def _engine_steps(original: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    """ZeRO steps the optimizer once for each part of its state."""
    _recorder.enter_step(engine)
    result = original(engine, *args, **kwargs)
    _recorder.leave_step()
    return result


@_wraps("torch.amp.grad_scaler", "GradScaler.step")
def _scaler_decides(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    _recorder.moment += 1
    return _scaler_unscales(original, *args, **kwargs)


@_wraps("torch.amp.grad_scaler", "GradScaler.unscale_")
@_wraps("torch.distributed.fsdp.sharded_grad_scaler", "ShardedGradScaler.unscale_")
def _scaler_unscales(original: Any, scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if _recorder.follows_clips():
        with _channel.containing("clips"):
            _recorder.clips.unscales(scaler, optimizer)
    return original(scaler, optimizer, *args, **kwargs)


@_wraps("torch.amp.grad_scaler", "GradScaler.update")
@_wraps("torch.distributed.fsdp.sharded_grad_scaler", "ShardedGradScaler.update")
def _scaler_updates(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    _recorder.moment += 1
    _recorder.clips.scaler_updates()
    return original(*args, **kwargs)


@_wraps("torch.nn.utils.clip_grad", "clip_grad_norm_")
@_wraps("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel.clip_grad_norm_")
def _clips(original: Any, /, parameters: Any, max_norm: Any, norm_type: Any = 2.0, *args: Any, **kwargs: Any) -> Any:
    """FSDP1's method has the module in the first place."""
    parameters = list(parameters) if isinstance(parameters, Iterator) else parameters
    if float(norm_type) != 2 or not _recorder.follows_clips():
        return original(parameters, max_norm, norm_type, *args, **kwargs)
    holders = parameters.parameters() if hasattr(parameters, "parameters") else parameters
    with _recorder.clips.clipping([holders] if hasattr(holders, "grad") else list(holders), max_norm, users_line()):
        return original(parameters, max_norm, norm_type, *args, **kwargs)


@_wraps("torch.cuda.graphs", "CUDAGraph.replay")
def _graph_is_replayed(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    _recorder.graph_is_replayed()
    return original(*args, **kwargs)


@_wraps("torch.distributed.pipelining.schedules", "PipelineScheduleSingle.step")
@_wraps("torch.distributed.pipelining.schedules", "PipelineScheduleMulti.step")
def _schedule_steps(original: Any, schedule: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _recorder.backward_of_a_library() if schedule._has_backward else contextlib.nullcontext():
        return original(schedule, *args, **kwargs)


_receivers: set[int] = set()


@_wraps("torch.distributed.distributed_c10d", "isend")
def _sends(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    work = original(*args, **kwargs)
    with _channel.containing("sends"):
        call, dist = arguments_of(original, *args, **kwargs), sys.modules["torch.distributed"]
        if call["tensor"].is_floating_point() and call["tensor"].dim() > 1:
            rank, group = call.get("dst"), call.get("group") or dist.group.WORLD
            if (rank := dist.get_global_rank(group, call["group_dst"]) if rank is None else rank) not in _receivers:
                _receivers.add(rank)
                _channel.write(Sent(int(rank)))
    return work


@_wraps("accelerate.data_loader", "prepare_data_loader")
def _loader_prepared(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules.fixes.data._loaders import shares_of_its_own_sampler

    loader = original(*args, **kwargs)
    with _channel.containing("epochs"):
        if shares_of_its_own_sampler(loader) > 1:
            _channel.note("sharded twice")
    return loader


@_wraps("torch._tensor", "Tensor.register_hook")
def _tensor_hooked(original: Any, tensor: Any, hook: Any) -> Any:
    _recorder.hooked(tensor, hook)
    return original(tensor, hook)


_noting("join", "torch.distributed.algorithms.join", "Join.__exit__")
_noting("local SGD", "accelerate.local_sgd", "LocalSGD.__enter__")
_noting("local SGD", "torch.distributed.algorithms.model_averaging.averagers", "ModelAverager.__init__")
_noting("loader", "torch.utils.data.dataloader", "DataLoader.__iter__")


@_wraps("torch.utils.data.distributed", "DistributedSampler.__iter__")
def _epoch_begins(original: Any, sampler: Any, /) -> Any:
    with _channel.containing("epochs"):
        _recorder.sampler_begins(sampler)
    return original(sampler)


_passes: weakref.WeakKeyDictionary[Any, tuple[int, int, int]] = weakref.WeakKeyDictionary()


@_on_import("torch.utils.data.dataloader")
def _cut_epochs(module: Any) -> None:
    if _channel.orders.cuts_epochs:
        _wrap(module, "_BaseDataLoaderIter.__next__", _next_of_a_short_epoch)


def _next_of_a_short_epoch(original: Any, batches: Any, /) -> Any:
    """A pass that only prepares the data, before any training, stays whole."""
    now = _recorder.step_count, _recorder.backward_count, _recorder.evaluation_count
    if not batches._num_yielded:
        _passes[batches] = now
    steps, backwards, evaluations = (count - start for count, start in zip(now, _passes.get(batches, now), strict=True))
    if steps >= _CUT_AFTER or (_recorder.step_count and not backwards and evaluations >= _CUT_AFTER):
        raise StopIteration
    return original(batches)


@_wraps("transformers.training_args", "TrainingArguments.__post_init__")
def _keep_off_the_hub(original: Any, arguments: Any, /, *args: Any, **kwargs: Any) -> None:
    """No overlay would keep a checkpoint from being pushed over the user's own."""
    original(arguments, *args, **kwargs)
    arguments.push_to_hub = False


@_wraps("transformers.trainer_callback", "DefaultFlowCallback.on_step_end")
def _trainer_stepped(original: Any, flow: Any, arguments: Any, state: Any, control: Any, /, **kwargs: Any) -> Any:
    control = original(flow, arguments, state, control, **kwargs)
    _saves.forced = ""
    if _channel.orders.forces_save and _recorder.step_count == min(_CUT_AFTER, _channel.orders.limit):
        strategy = getattr(arguments.save_strategy, "value", arguments.save_strategy)
        steps_per_epoch = round(state.global_step / state.epoch) if state.epoch else 0
        period = int({"steps": state.save_steps, "epoch": steps_per_epoch}.get(strategy) or state.max_steps)
        steps_to_a_save = -state.global_step % period
        is_near = _recorder.step_count + steps_to_a_save <= min(_NEAR_STEPS, _channel.orders.limit)
        if strategy != "no" and not (is_near and state.global_step + steps_to_a_save < state.max_steps):
            control.should_save, _saves.forced = True, strategy
    return control


@_wraps("transformers.trainer_callback", "CallbackHandler.on_train_begin")
def _trainer_begins(original: Any, handler: Any, arguments: Any, /, *args: Any, **kwargs: Any) -> Any:
    _channel.note("Trainer")
    for setting in INEXACT_RESUME:
        if getattr(arguments, setting, False):
            _channel.note(setting)
    return original(handler, arguments, *args, **kwargs)


@_wraps("torch", "load")
@_wraps("safetensors.torch", "load_file")
def _loads(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    _channel.loads(args[0] if args else kwargs.get("f") or kwargs.get("filename"))
    return original(*args, **kwargs)


@_wraps("torch.optim.optimizer", "Optimizer.state_dict")
def _optimizer_saved(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    _saves.has_optimizer = True
    return original(*args, **kwargs)


def _caller_of(name: str) -> str:
    """The function that called the wrapped one of this name."""
    frame: Any = sys._getframe()
    while frame.f_code.co_name != f"patched_{name}":
        frame = frame.f_back
    return frame.f_back.f_code.co_name if frame.f_back else ""


@_wraps("torch", "save")
def _torch_saves(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _caller_of("save") == "__reduce__":  # To pickle a tensor is to call this.
        return original(*args, **kwargs)
    with _saves.saving(args[1] if len(args) > 1 else kwargs.get("f")):
        return original(*args, **kwargs)


@_wraps("safetensors.torch", "save_file")
def _safetensors_saves(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _saves.saving(args[1] if len(args) > 1 else kwargs.get("filename")):
        return original(*args, **kwargs)


@_wraps("lightning.fabric.utilities.cloud_io", "_atomic_save")
@_wraps("lightning_fabric.utilities.cloud_io", "_atomic_save")
def _lightning_saves(original: Any, /, checkpoint: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
    """It gives `torch.save` a buffer, which has no name."""
    with _saves.saving(filepath, is_whole=True):
        return original(checkpoint, filepath, *args, **kwargs)


@_wraps("torch.distributed.checkpoint.state_dict_saver", "save")
@_wraps("torch.distributed.checkpoint.state_dict_saver", "async_save")
def _dcp_saves(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _saves.saving(kwargs.get("checkpoint_id") or getattr(kwargs.get("storage_writer"), "path", None)):
        result = original(*args, **kwargs)
    _saves.goes_on_until(getattr(result, "upload_completion", result))
    return result
