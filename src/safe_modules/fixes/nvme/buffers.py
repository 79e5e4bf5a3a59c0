"""Swap buffers that are too small or too few. `check-config` uses the same arithmetic, which needs no weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes.zero import ENGINE, PARTITIONS, STAGE_3, SWAPPER

FIX = Fix(
    id="deepspeed.nvme-buffers",
    kinds=("refuses", "warns"),
    added_in="0.1.0",
    symptom=(
        'NVMe offload dies, often in its second step, with "More elements N than buffer size", "Not enough '
        'buffers" or a bare AssertionError.'
    ),
    cause="buffer_size and buffer_count are never compared with the model, only asserted where a buffer is taken.",
    remedy="Name the key and a value that will do at initialize: in an error, or a warning if a step may need less.",
    links=(
        "https://github.com/deepspeedai/DeepSpeed/issues/3062",
        "https://github.com/deepspeedai/DeepSpeed/issues/3506",
    ),
    log_lines=(
        "More elements ... than buffer size",
        "Not enough buffers ... for swapping",
        "Not enough swap in buffers",
        "assert pinned_buffers is not None",
        "ran out of swap buffers",
    ),
    relies_on=(
        *PARTITIONS,
        Names(
            SWAPPER,
            "AsyncPartitionedParameterSwapper",
            "elements_per_buffer aligned_elements_per_buffer use_gds param_id_to_buffer_id swap_config "
            "_io_aligned_numel buffers param_buffer_count param_id_to_numel available_swap_in_buffers id_to_path",
        ),
        Names(ENGINE, "DeepSpeedEngine", "_config"),
        Names(STAGE_3, "DeepSpeedZeroOptimizer_Stage3", "fp16_groups swap_optimizer _swappable_optimizer_subgroup"),
    ),
)


@FIX.wraps(SWAPPER, "AsyncPartitionedParameterSwapper.get_buffer", "self", "param", "numel")
def _get_buffer(
    original: Callable[..., Any], swapper: Any, /, param: Any, numel: int, *args: Any, **kwargs: Any
) -> Any:
    """`zero.Init` meets the parameters one by one. It goes on, so that `initialize` can name a size that fits all."""
    if numel > swapper.elements_per_buffer:
        if swapper.use_gds or swapper.param_id_to_buffer_id:
            _refuse(size_problem(swapper.swap_config.buffer_size, {"one parameter": numel}))
        size = swapper._io_aligned_numel(numel)
        swapper.buffers = swapper.buffers.new_empty(size * swapper.param_buffer_count)
        swapper.elements_per_buffer = swapper.aligned_elements_per_buffer = size
    return original(swapper, param, numel, *args, **kwargs)


@FIX.wraps(ENGINE, "DeepSpeedEngine.__init__")
def _init(original: Callable[..., None], engine: Any, /, *args: Any, **kwargs: Any) -> None:
    original(engine, *args, **kwargs)
    _refuse(_problems(engine))


def _problems(engine: Any) -> Any:

    from safe_modules.fixes.nvme._partitions import lives_on_disk

    optimizer, zero = engine.optimizer, engine._config.zero_config
    swapped = {name: p for name, p in engine.module.named_parameters() if getattr(p, "nvme_swapper", None)}
    for swapper in {parameter.nvme_swapper for parameter in swapped.values()}:
        settings = swapper.swap_config
        sizes = {name: p.ds_tensor.ds_numel for name, p in swapped.items() if p.ds_id in swapper.param_id_to_numel}
        yield from size_problem(settings.buffer_size, sizes)
        reuse_distance = zero.max_reuse_distance if hasattr(optimizer, "fp16_groups") else 0  # Only training reuses.
        for problem in count_problem(settings.buffer_count, engine.module, lives_on_disk, reuse_distance):
            FIX.warn(problem)  # A step that skips layers may do with fewer.
    if getattr(optimizer, "swap_optimizer", False):
        settings, inner = zero.offload_optimizer, optimizer.optimizer
        states = states_per_parameter(type(inner).__name__, inner.defaults)
        groups = sum(map(optimizer._swappable_optimizer_subgroup, range(len(optimizer.fp16_groups))))
        at_once = min(groups, 1 + settings.pipeline_read + settings.pipeline_write)
        yield from optimizer_count_problem(settings.buffer_count, states, at_once)


@FIX.wraps(SWAPPER, "AsyncPartitionedParameterSwapper.swap_in", "self", "params")
def _swap_in(original: Callable[..., None], swapper: Any, /, params: Any, *args: Any, **kwargs: Any) -> None:
    try:
        original(swapper, params, *args, **kwargs)
    except AssertionError as error:
        if not str(error).startswith("Not enough buffers"):
            raise
        # `initialize` cannot foresee what the program gathers by hand, or in what order it calls its layers.
        needed = swapper.param_buffer_count - swapper.available_swap_in_buffers() + len(params)
        raise AssertionError(
            f"{error}. Raise zero_optimization.offload_param.buffer_count from {swapper.param_buffer_count} to at "
            f"least {needed}; {len(swapper.id_to_path)} is always enough."
        ) from None


def _refuse(problems: Any) -> None:
    if message := " ".join(problems):
        raise FIX.refusal(message, ValueError)


PARAMETERS, OPTIMIZER = "zero_optimization.offload_param", "zero_optimization.offload_optimizer"


def size_problem(buffer_size: int, partitions: Mapping[str, int]) -> Iterator[str]:
    """`partitions` are the sizes, by name, of those that go to disk."""
    name = max(partitions, key=partitions.__getitem__, default="")
    if name and partitions[name] > buffer_size:
        yield (
            f"{PARAMETERS}.buffer_size is {buffer_size}, but a rank's partition of {name} has {partitions[name]} "
            f"elements. Set it to at least {partitions[name]}."
        )


def count_problem(
    buffer_count: int, model: Any, is_on_disk: Callable[[Any], bool], reuse_distance: int
) -> Iterator[str]:
    """A parameter keeps its buffer for as long as it is gathered, and the last layers stay so for the backward pass."""
    layers = [own for module in model.modules() if (own := list(module.parameters(recurse=False)))]
    widest = max((sum(map(is_on_disk, layer)) for layer in layers), default=0)

    def kept(passes: int) -> set[Any]:
        found: set[Any] = set()
        distance = 0
        for layer in reversed(layers):
            if distance < reuse_distance:
                found.update(filter(is_on_disk, layer))
            distance += passes * sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in layer)
        return found

    # The later layers run twice before a parameter is used again, or three times with activation checkpointing.
    if buffer_count < max(widest, sum(parameter.requires_grad for parameter in kept(3))):
        enough = min(len(kept(2)) + 2 * widest, sum(map(is_on_disk, model.parameters())))
        other_way = ", or lower stage3_max_reuse_distance" if buffer_count >= widest else ""
        yield (
            f"{PARAMETERS}.buffer_count is {buffer_count}, but a step through all layers holds more partitions from "
            f"disk at once. Set it to {enough}{other_way}."
        )


def optimizer_count_problem(buffer_count: int, states: int, groups_at_once: int) -> Iterator[str]:
    if buffer_count < (needed := (2 + states) * groups_at_once):
        yield (
            f"{OPTIMIZER}.buffer_count is {buffer_count}, but a step holds the weights, gradient and {states} states "
            f"of {groups_at_once} sub-group{'s' * (groups_at_once > 1)} at once. Set it to at least {needed}."
        )


def states_per_parameter(name: str, settings: Mapping[str, Any]) -> int:
    """For an optimizer that is not known, none: too low a guess refuses nothing that works."""
    if "adam" in name.lower() or "lamb" in name.lower():
        return 2 + (settings.get("amsgrad") is True)
    return int("lion" in name.lower() or "adagrad" in name.lower() or bool(settings.get("momentum")))
