from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Hook
from safe_modules.engine.interventions import fire
from safe_modules.fixes._ranks import announce
from safe_modules.fixes.deepspeed import ENGINE

ID = "deepspeed.nvme-optimizer-resume"


def _load_checkpoint(original: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not getattr(engine.optimizer, "swap_optimizer", False):
        return original(engine, *args, **kwargs)
    from safe_modules._deepspeed.nvme_optimizer import restore
    from safe_modules.checkpoint._shadow import shadowed
    from safe_modules.checkpoint._together import failing_together

    optimizer, load_model, read_swap_files = (
        engine.optimizer,
        engine._load_checkpoint,
        engine.optimizer.reset_swap_buffers,
    )
    request: dict[str, Any] = {}

    def note_request(load_dir: str, tag: Any, **options: Any) -> Any:
        request.update(options, folder=load_dir, tag=tag)  # Only here has stock looked up the latest tag.
        return load_model(load_dir, tag, **options)

    def restore_and_read() -> None:
        if not request["load_module_only"]:
            with failing_together(optimizer.dp_process_group):
                restore(engine, request["folder"], request["tag"], request["load_optimizer_states"])
            fire(ID, f"restored the optimizer's moments, step count and small sub-groups from {request['folder']}")
        read_swap_files()

    announce(ID, optimizer.dp_process_group)()
    with (
        shadowed(engine, "_load_checkpoint", note_request),
        shadowed(optimizer, "reset_swap_buffers", restore_and_read),
    ):
        return original(engine, *args, **kwargs)


FIX = Fix(
    id=ID,
    symptom="With the optimizer on NVMe, a resumed run silently starts Adam afresh, and some weights are lost.",
    cause="load_checkpoint copies the swap files back, but skips the ZeRO shard that says what they are.",
    remedy="Read the shard, attach the moments to their files, and restore the sub-groups that are too small to swap.",
    affected="deepspeed 0.17.2 to 0.20.3, at least; tested on 0.20.3",
    links=("https://github.com/deepspeedai/DeepSpeed/issues/7549",),
    hooks=(Hook(ENGINE, "DeepSpeedEngine.load_checkpoint", _load_checkpoint),),
)
