"""Saves and restores where accelerate's loaders stand, in one small file for each rank."""

from __future__ import annotations

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import load

from safe_modules._data import randomness as randomness
from safe_modules._data.passes import progress_of
from safe_modules._runtime.events import no_way_back
from safe_modules._saves import integrity, versioned
from safe_modules._saves import manifest as manifests

VERSION = 1
Folder = str | os.PathLike[str]


def _file(folder: Folder, rank: int) -> Path:
    return Path(folder, f"data_order_{rank}.pt")


def _dataset_length(loader: Any) -> int | None:
    if isinstance(loader.dataset, torch.utils.data.IterableDataset):
        return None  # A rank's share of one depends on the number of ranks.
    try:
        return len(loader.dataset)
    except Exception:  # A dataset whose sampler supplies its keys needs none, and says so in any way that it likes.
        return None


def _own_state(loader: Any) -> torch.Tensor | None:
    """accelerate has one file for the states of all ranks' stateful loaders, which the last to write it wins."""
    if not loader.use_stateful_dataloader or PartialState().num_processes == 1:
        return None
    torch.save(loader.state_dict(), file := io.BytesIO())  # Packed, since it may hold objects of the user's own.
    return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)


def load_own_state(loader: Any, saved: dict[str, Any], options: dict[str, Any]) -> None:
    if loader.use_stateful_dataloader and saved.get("state") is not None and has_same_ranks(saved):
        loader.load_state_dict(load(io.BytesIO(saved["state"].numpy().tobytes()), **options))


def has_same_ranks(saved: dict[str, Any]) -> bool:
    return saved.get("ranks") == PartialState().num_processes


def _describe(loader: Any) -> dict[str, Any]:
    progress, sampler = progress_of(loader), randomness.seedable_sampler(loader)
    if progress.if_skipped is not None:
        return progress.if_skipped[0]
    current, epoch = progress.current, loader.iteration
    unfinished = None
    if current is not None:
        unfinished = {
            **vars(current),
            "random_at_start": randomness.storable(current.random_at_start),
            "random_at_last_batch": randomness.storable(current.random_at_last_batch),
        }
        # accelerate counts an epoch only when the loop asks for a batch after the last.
        if current.is_on_last_batch and not current.was_left and epoch == current.epoch:
            epoch += 1
    return {
        "length": _dataset_length(loader),
        "global_batch": randomness.global_batch(loader),
        "ranks": PartialState().num_processes,
        "state": _own_state(loader),
        "epoch": int(epoch),
        "passes": progress.passes,
        "seed": None if sampler is None else int(sampler.initial_seed),
        "generators": randomness.states_of(randomness.generators(loader)),
        "unfinished": unfinished and {**unfinished, "epoch": int(unfinished["epoch"])},
    }


def save(loaders: Sequence[Any], folder: Folder, rank: int) -> None:
    if loaders:
        described = [_describe(loader) if randomness.is_prepared(loader) else None for loader in loaders]
        with no_way_back():  # A full disk stops the save, as it would at accelerate's first file.
            versioned.write(_file(folder, rank), VERSION, loaders=described)


def _read(folder: Folder, rank: int) -> list[Any] | None:
    return versioned.read(_file(folder, rank), VERSION, "loaders")


def _was_left_behind(folder: Folder) -> bool:
    """Whether an unpatched job has saved over the checkpoint that these files were part of."""
    manifest, path = manifests.read_if_sound(Path(folder, manifests.NAME)), _file(folder, 0)
    if manifest is None or not path.is_file() or path.stat().st_mtime_ns > manifest.last_modified():
        return False
    return integrity.was_overwritten(Path(folder), manifest)


def _place(saved: dict[str, Any] | None) -> Any:
    return saved and (saved["epoch"], saved["unfinished"] and saved["unfinished"]["batches"])


def _shared_part(saved: dict[str, Any]) -> dict[str, Any]:
    """What another rank can use of rank 0's record: the order, but not the draws that each rank makes for itself."""

    def shared(generators: dict[str, Any]) -> dict[str, Any]:
        return {name: state for name, state in generators.items() if name != "loader"}

    unfinished = saved["unfinished"] and {
        **saved["unfinished"],
        "generators": shared(saved["unfinished"]["generators"]),
        "random_at_start": None,
        "random_at_last_batch": None,
    }
    return {**saved, "generators": shared(saved["generators"]), "unfinished": unfinished, "state": None}


def read(folder: Folder, rank: int) -> list[Any] | None:
    """This rank's records. A save by the main rank alone leaves the others none, or those of an earlier save."""
    if _was_left_behind(folder):
        return None
    own, main = _read(folder, rank), _read(folder, 0) if rank else None
    if main is None or (own is not None and _place(own[0]) == _place(main[0]) and _agree(own, main)):
        return own
    return [saved and _shared_part(saved) for saved in main]


def _agree(own: list[Any], main: list[Any]) -> bool:
    """Loaders that only one rank has, or runs, say nothing about the age of the file."""
    pairs = zip(own, main, strict=False)
    return all(_place(a) == _place(b) for a, b in pairs if a and b and a["passes"] and b["passes"])


def fits(loader: Any, saved: dict[str, Any]) -> bool:
    return saved["length"] == _dataset_length(loader)


def is_same_loader(loader: Any, saved: dict[str, Any]) -> bool:
    """In its data, its batches and its own seeds: a new seed is the usual way round a bad stretch of data."""
    if not (has_same_ranks(saved) and fits(loader, saved) and saved["global_batch"] == randomness.global_batch(loader)):
        return False
    if saved["seed"] is not None or isinstance(loader.dataset, torch.utils.data.IterableDataset):
        return True  # Their generators are seeded anew in each epoch.
    then = {name: torch.Generator().set_state(state).initial_seed() for name, state in saved["generators"].items()}
    return all(then.get(name) == each.initial_seed() for name, each in randomness.generators(loader).items())
