from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names, arguments_of
from safe_modules.fixes._shared import RANKS, active_fixes
from safe_modules.fixes.saves._writers import (
    enclosing_save,
    is_a_path,
    leave_to_stock,
    taking_part,
    warner,
    watch_writers,
    watched,
)
from safe_modules.fixes.zero import ENGINE

FIX = Fix(
    id="deepspeed.torn-tag",
    kinds=("repairs", "refuses", "warns"),
    added_in="0.2.0",
    symptom=(
        "A save_checkpoint over a tag that is killed or fills the disk loses the checkpoint, or leaves shards of two "
        "steps, which load with no error."
    ),
    cause="Each rank rewrites its files in place, and nothing records that all of them finished.",
    remedy="Keep the old files until a manifest of the new ones is committed, then write `latest`. Check on load.",
    links=("https://github.com/hiyouga/LlamaFactory/issues/6208",),
    relies_on=(
        *RANKS,
        Names(ENGINE, "DeepSpeedEngine", "checkpoint_engine _get_ckpt_name _get_zero_ckpt_name save_zero_checkpoint"),
        Names(ENGINE, "DeepSpeedEngine", "use_node_local_storage"),
        Names(ENGINE, "DeepSpeedEngine", "_write_latest_tag", new_in="0.20.2"),
        Names(ENGINE, "", "dp_index_to_str", new_in="0.18"),
    ),
    acts_together=True,
)


def _uses_plain_files(engine: Any) -> bool:
    return type(engine.checkpoint_engine).__name__ == "TorchCheckpointEngine"


@FIX.wraps(ENGINE, "DeepSpeedEngine.save_checkpoint", "self", "save_dir", "tag", "client_state", "save_latest")
def _save_checkpoint(original: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    from pathlib import Path

    from safe_modules._runtime.ranks import Ranks
    from safe_modules.fixes.saves._saving import Save, save_together

    call = arguments_of(original, engine, *args, **kwargs)
    parent, saves_latest = call.get("save_dir"), call.get("save_latest", True)
    if not (parent and is_a_path(parent) and _uses_plain_files(engine)):
        leave_to_stock(FIX, "a save through another checkpoint engine than torch's")
        return original(engine, *args, **kwargs)
    tag = f"global_step{engine.global_steps}" if call.get("tag") is None else str(call["tag"])
    folder = Path(parent, tag)

    if (writes := enclosing_save(folder / "file")) is not None:  # Trainer or accelerate commits it with the rest.
        result = original(engine, *args, **kwargs)
        _note_swap_files(engine, parent, tag, writes)
        if saves_latest and engine.global_rank == 0:
            writes.note(Path(parent, "latest"))
        return result
    if not (ranks := Ranks.of()).all_have(FIX.id, have_met=engine.global_steps > 0):
        return original(engine, *args, **kwargs)

    def write(writes: Any) -> Any:
        positional, named = ((*args[:3], False, *args[4:]), {}) if len(args) > 3 else (args, {"save_latest": False})
        result = watched(lambda: original(engine, *positional, **kwargs | named))(writes)
        _note_swap_files(engine, parent, tag, writes)
        return result

    own = [engine._get_ckpt_name, *[engine._get_zero_ckpt_name] * bool(engine.save_zero_checkpoint)]
    signs = [os.path.basename(name(parent, tag)) for name in own]
    ends_with_shards = engine.zero_optimization() and not getattr(engine.optimizer, "swap_optimizer", False)
    last = {"*zero_pp_rank_*optim_states.pt": ranks.size} if ends_with_shards else {}
    save = Save(folder, "deepspeed", FIX.id, active_fixes(), signs, last, is_sharded=True)
    return save_together(save, write, ranks, lambda: _write_latest(engine, parent, tag) if saves_latest else None)


def _note_swap_files(engine: Any, parent: Any, tag: str, writes: Any) -> None:
    """They are copied, so no writer tells of them."""
    if getattr(engine.optimizer, "swap_optimizer", False):
        from safe_modules.fixes.nvme._optimizer import swap_files

        for path in swap_files(engine, parent, tag).rglob("*"):
            writes.note(path)


def _write_latest(engine: Any, parent: Any, tag: str) -> None:
    from pathlib import Path

    from safe_modules.fixes.saves._replacing import write_at_once

    if hasattr(engine, "_write_latest_tag"):
        return engine._write_latest_tag(parent, tag)
    write_at_once(os.path.join(parent, "latest"), lambda path: Path(path).write_text(tag), FIX, FIX.id)


@FIX.wraps(ENGINE, "DeepSpeedEngine.load_checkpoint", "self", "load_dir", "tag")
def _load_checkpoint(
    original: Callable[..., Any], engine: Any, /, load_dir: Any, tag: Any = None, *args: Any, **kwargs: Any
) -> Any:
    from pathlib import Path

    from safe_modules._runtime.ranks import Ranks
    from safe_modules.fixes.saves import _loading, _names
    from safe_modules.fixes.saves._folder import PREVIOUS

    if not (is_a_path(load_dir) and _uses_plain_files(engine)) or engine.load_universal_checkpoint():
        return original(engine, load_dir, tag, *args, **kwargs)
    call = arguments_of(original, engine, load_dir, tag, *args, **kwargs)
    is_whole_engine = not call.get("load_module_only", False)
    is_stage_3 = engine.zero_optimization_partition_weights()
    # One rank may load weights alone, but never its part of a partition.
    together = is_stage_3 or (
        engine.zero_optimization() and is_whole_engine and call.get("load_optimizer_states", True)
    )
    latest = Path(load_dir, "latest")
    name = str(tag) if tag is not None else latest.read_text().strip() if latest.is_file() else None

    def is_read(file: str) -> bool:
        return _names.kind_of(file) != "optimizer" or is_whole_engine or is_stage_3

    # With no `latest` on this rank's disk it still meets the others, about a folder that does not exist.
    load = _loading.Load(taking_part(FIX, Ranks.of(), bool(together)), warner(FIX), is_read)
    if load.named(Path(load_dir, "latest" if name is None else name)).name == PREVIOUS and name is not None:
        tag = os.path.join(name, PREVIOUS) if Path(name).name != PREVIOUS else tag
    return original(engine, load_dir, tag, *args, **kwargs)


@FIX.wraps(ENGINE, "DeepSpeedEngine.__init__")
def _announce(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    from safe_modules._runtime.ranks import Ranks

    Ranks.of().announce(FIX.id)
    original(*args, **kwargs)


watch_writers(FIX)
