"""Saves and loads where accelerate's loaders stand, in one small file for each rank."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import OPTIMIZER_NAME, load

from safe_modules._runtime.events import Reporter, no_way_back
from safe_modules.fixes.data import _loaders, _places, _randomness, _replay
from safe_modules.fixes.data._places import Record, progress_of
from safe_modules.fixes.saves import _integrity, _manifest, _versioned

VERSION = 2
Folder = str | os.PathLike[str]


def _file(folder: Folder, rank: int) -> Path:
    return Path(folder, f"data_order_{rank}.pt")


def _own_state(loader: Any) -> torch.Tensor | None:
    """accelerate has one file for the states of all ranks' stateful loaders, which the last to write it wins."""
    if not loader.use_stateful_dataloader or PartialState().num_processes == 1:
        return None
    torch.save(loader.state_dict(), file := io.BytesIO())  # Packed, since it may hold objects of the user's own.
    return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)


def _describe(loader: Any) -> Record:
    progress = progress_of(loader)
    offer = progress.offer
    is_still_on_offer = offer and offer.is_restart and offer.passes_at_load == progress.passes
    if is_still_on_offer and (offered := _places.offered_record(loader)):
        return offered
    current, epoch = progress.current, loader.iteration
    # accelerate counts an epoch only when the loop asks for a batch after the last.
    if current is not None and current.is_on_last_batch and not current.was_left and epoch == current.epoch:
        epoch += 1
    return _places.place_of(loader) | {
        "identity": _places.identity_of(loader),
        "global_batch": _loaders.global_batch(loader),
        "ranks": PartialState().num_processes,
        "state": _own_state(loader),
        "epoch": int(epoch),
        "scripts_seed": progress.scripts_seed,
        "is_drawn_from": progress.is_drawn_from,
        "workers": progress.workers_for_next_pass() if loader.persistent_workers else None,
        "runs_on_copies": progress.runs_on_copies,
        "only_evaluates": not progress.has_trained and _places.optimizer_steps > 0,
        "unfinished": current and _describe_pass(loader, current),
        "finished": progress.finished and _describe_pass(loader, progress.finished),
    }


def _describe_pass(loader: Any, each: _replay.Pass) -> dict[str, Any]:
    described = vars(each) | {"epoch": int(each.epoch)}
    for name in ("random_at_start", "random_at_last_batch"):
        state = getattr(each, name)
        described[name] = state and _randomness.storable(_randomness.global_state() | state)
    if (log := progress_of(loader).log) is not None:
        described["workers"] = _replay.describe_workers(loader, log, each.batches)
    return described


def _worth_saving(prepared: Sequence[Any]) -> Iterator[tuple[int, Any]]:
    """accelerate keeps every loader, although a script may build one for each epoch, rollout or evaluation.

    One is finished when another of its kind has been prepared since it was last read. And if the newest has served for
    as many passes as its twin before it, it is finished too: a restart will build the next.
    """
    latest: dict[Any, tuple[int, Any]] = {}
    kept = {}
    for number, loader in reversed(list(enumerate(prepared))):
        if not _loaders.is_prepared(loader):
            continue
        progress = progress_of(loader)
        kind = progress.identity and progress.identity.kind, progress.has_trained
        successor_number, successor = latest.setdefault(kind, (number, loader))
        newest, is_running = progress_of(successor), progress.current and not progress.current.was_left
        if successor is loader or is_running or not (0 <= progress.last_read_at < newest.prepared_at):
            kept[number] = loader
        elif newest.current is None and newest.passes == progress.passes and _are_twins(successor, loader):
            kept.pop(successor_number, None)
    trained = [number for number, loader in kept.items() if progress_of(loader).has_trained]
    if len(trained) == 1 and _is_cached(progress_of(kept[trained[0]])):
        del kept[trained[0]]
    return reversed(kept.items())


def _is_cached(progress: _places.Progress) -> bool:
    """Training goes on after its only pass, as under `itertools.cycle`. A restart needs that same pass again."""
    is_over = progress.passes == 1 and progress.finished is not None
    return is_over and _places.optimizer_steps > progress.steps_when_finished + 1  # One may end a short window.


def _are_twins(one: Any, other: Any) -> bool:
    return _places.identity_of(one) == _places.identity_of(other)


def save(prepared: Sequence[Any], folder: Folder, rank: int) -> None:
    if prepared:
        records = [_describe(loader) | {"number": number} for number, loader in _worth_saving(prepared)]
        with no_way_back():  # A full disk stops the save, as it would at accelerate's first file.
            _versioned.write(_file(folder, rank), VERSION, loaders=records)


def _read(folder: Folder, rank: int) -> list[Record] | None:
    if (records := _versioned.read(_file(folder, rank), VERSION, "loaders")) is None:
        return None
    return [
        saved if "identity" in saved else saved | {"identity": _loaders.of_format_1(saved, rank), "number": number}
        for number, saved in enumerate(records)
        if saved is not None
    ]


def _was_left_behind(folder: Folder) -> bool:
    """Whether an unpatched job has saved over the checkpoint that these files were part of."""
    manifest, path = _manifest.read_if_sound(Path(folder, _manifest.NAME)), _file(folder, 0)
    if manifest is None or not path.is_file() or path.stat().st_mtime_ns > manifest.last_modified():
        return False
    return _integrity.was_overwritten(Path(folder), manifest)


def _place(saved: Record) -> Any:
    return saved["epoch"], saved["unfinished"] and saved["unfinished"]["batches"]


def _shared_part(saved: Record) -> Record:
    """What another rank can use of rank 0's record: the order, but not the draws that each rank makes for itself."""

    def without(entries: dict[str, Any], *names: str) -> dict[str, Any]:
        return {name: value for name, value in entries.items() if name not in names}

    shared = without(saved, "workers", "state") | {"generators": without(saved["generators"], "loader")}
    shared["identity"] = without(saved["identity"], *(f"seed of {name}" for name in saved["generators"]))
    for name in filter(saved.get, ("unfinished", "finished")):
        own = {"generators": without(saved[name]["generators"], "loader"), "random_at_start": None}
        shared[name] = saved[name] | own | {"random_at_last_batch": None}
        if known := saved[name].get("workers"):
            shared[name]["workers"] = known | dict.fromkeys(("at_start", "states"), [None] * len(known["states"]))
    return shared


def read(folder: Folder, rank: int) -> list[Record] | None:
    """This rank's records. A save by the main rank alone leaves the others none, or those of an earlier save."""
    if _was_left_behind(folder):
        return None
    own, main = _read(folder, rank), _read(folder, 0) if rank else None
    return own if main is None or (own is not None and _agree(own, main)) else list(map(_shared_part, main))


def _agree(own: list[Record], main: list[Record]) -> bool:
    """Loaders that only one rank has, or runs, say nothing about the age of the file."""
    pairs = enumerate(zip(own, main, strict=False))
    return all(_place(a) == _place(b) for number, (a, b) in pairs if not number or (a["passes"] and b["passes"]))


def restore(call: dict[str, Any], records: list[Record] | None, report: Reporter) -> None:
    """`call` has the arguments of `load_accelerator_state`, which has just returned."""
    folder, optimizers, _places.has_loaded = call["input_dir"], call["optimizers"], True
    prepared = {number: each for number, each in enumerate(call["dataloaders"]) if _loaders.is_prepared(each)}
    if call["models"] and not optimizers and Path(folder, f"{OPTIMIZER_NAME}.bin").exists():
        return  # The script only looks at the weights.
    is_restart = not any(_is_in_use(progress_of(each), bool(optimizers)) for each in prepared.values())
    if records is None:
        if is_restart and any(map(_loaders.order_can_vary, prepared.values())):
            report.warn(
                f"{folder} does not hold the data loaders' epoch and shuffle, so they start as in a new run. Examples "
                "may repeat in this resume; later checkpoints will hold them."
            )
        return
    for number, loader in prepared.items():
        # A record with no kind is known only by its number. One that fits the loader of its number is that one's.
        own = [each for each in records if each["number"] == number]
        others = [each for each in reversed(records) if "kind" in each["identity"] and not _is_claimed(each, prepared)]
        _places.offer(loader, own + others, is_restart, report)
        saved = next((each for each in own + others if _fits(loader, each)), None)
        if saved and loader.use_stateful_dataloader and saved.get("state") is not None and _has_same_ranks(saved):
            loader.load_state_dict(load(io.BytesIO(saved["state"].numpy().tobytes()), **call.get("load_kwargs") or {}))


def _is_in_use(progress: _places.Progress, has_optimizers: bool) -> bool:
    """A script may run through its data before it loads, as to count tokens. Its optimizers then show that it did."""
    return progress.has_trained or (progress.is_used and (progress.was_restored or not has_optimizers))


def _fits(loader: Any, saved: Record) -> bool:
    return not _loaders.differences(saved["identity"], _places.identity_of(loader))


def _is_claimed(saved: Record, prepared: dict[int, Any]) -> bool:
    return saved["number"] in prepared and _fits(prepared[saved["number"]], saved)


def _has_same_ranks(saved: Record) -> bool:
    return saved.get("ranks") == PartialState().num_processes


def is_trainers_own(loader: Any, saved: Record) -> bool:
    """Trainer seeds every generator, so even those that accelerate adds show a new seed."""
    is_alike = _has_same_ranks(saved) and saved["global_batch"] == _loaders.global_batch(loader)
    if not is_alike or saved["identity"]["length"] != _loaders.length_of(loader):
        return False
    if saved["seed"] is not None or _loaders.is_stream(loader):
        return True  # Their generators are seeded anew in each epoch.
    then = {name: _loaders.seed_of(state) for name, state in saved["generators"].items()}
    return all(then.get(name) == each.initial_seed() for name, each in _loaders.generators(loader).items())
