from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes.deepspeed import ENGINE, PARTITIONS, STAGE_3, SWAPPER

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
    affected="deepspeed 0.17.2 to 0.20.3, at least; tested on 0.20.3",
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
        from safe_modules._deepspeed.nvme_buffers import size_problem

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
    from safe_modules._deepspeed import nvme_buffers
    from safe_modules._deepspeed.nvme_partitions import lives_on_disk

    optimizer, zero = engine.optimizer, engine._config.zero_config
    swapped = {name: p for name, p in engine.module.named_parameters() if getattr(p, "nvme_swapper", None)}
    for swapper in {parameter.nvme_swapper for parameter in swapped.values()}:
        settings = swapper.swap_config
        sizes = {name: p.ds_tensor.ds_numel for name, p in swapped.items() if p.ds_id in swapper.param_id_to_numel}
        yield from nvme_buffers.size_problem(settings.buffer_size, sizes)
        reuse_distance = zero.max_reuse_distance if hasattr(optimizer, "fp16_groups") else 0  # Only training reuses.
        for problem in nvme_buffers.count_problem(settings.buffer_count, engine.module, lives_on_disk, reuse_distance):
            FIX.warn(problem)  # A step that skips layers may do with fewer.
    if getattr(optimizer, "swap_optimizer", False):
        settings, inner = zero.offload_optimizer, optimizer.optimizer
        states = nvme_buffers.states_per_parameter(type(inner).__name__, inner.defaults)
        groups = sum(map(optimizer._swappable_optimizer_subgroup, range(len(optimizer.fp16_groups))))
        at_once = min(groups, 1 + settings.pipeline_read + settings.pipeline_write)
        yield from nvme_buffers.optimizer_count_problem(settings.buffer_count, states, at_once)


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
