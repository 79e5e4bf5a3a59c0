"""The optimizer in a sharded checkpoint, and whether its groups fit a live one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from safe_modules._runtime.events import listing
from safe_modules.checkpoint._bitsandbytes import WRAPPER
from safe_modules.checkpoint._reader import Reader
from safe_modules.checkpoint._shards import Part, plain_name

# Where a value lies inside one parameter's state or one group, such as ("exp_avg",).
Location = tuple[str | int, ...]

_ALGORITHM_SETTINGS = ("betas", "dampening", "eps", "etas", "lambd", "lr_decay", "momentum", "momentum_decay", "rho")


class SavedOptimizer:
    def __init__(self, path: Path, index: int, key: str | Sequence[str | int] = "optimizer") -> None:
        candidates = [path / f"optimizer_{index}", path]
        folder = next((folder for folder in candidates if (folder / ".metadata").is_file()), None)
        if folder is None:
            raise FileNotFoundError(f"no sharded optimizer checkpoint: {candidates[0] / '.metadata'} does not exist")
        self.reader = Reader(folder)
        self.keys_by_name: dict[str, dict[Location, str]] = {}
        self.is_nested_by_bitsandbytes = False
        group_keys: dict[Location, str] = {}
        root = self._root(key if isinstance(key, str) else _dotted(key))
        for entry, path_of_entry in self.reader.paths().items():
            part, *where = path_of_entry[len(root) :] if path_of_entry[: len(root)] == root else (None,)
            if part == "state" and where:
                location = tuple(step for step in where[1:] if step != WRAPPER)
                self.is_nested_by_bitsandbytes |= WRAPPER in where
                self.keys_by_name.setdefault(plain_name(str(where[0])), {})[location] = entry
            elif part == "param_groups":
                group_keys[tuple(where)] = entry
                self.reader.request(entry)
        values = self.reader.read()
        self.groups: list[dict[str, Any]] = []
        for location, entry in group_keys.items():
            self.groups = assign(self.groups, location, values[entry])
        self._group_by_name = {
            plain_name(str(name)): number for number, group in enumerate(self.groups) for name in group["params"]
        }

    def _root(self, key: str) -> Location:
        paths = self.reader.paths().values()
        roots = {tuple(path[: path.index("param_groups")]) for path in paths if "param_groups" in path}
        for root in roots:
            if _dotted(root) == key:
                return root
        choices = " or ".join(sorted(f"key={_dotted(root)!r}" for root in roots))
        advice = f". Pass {choices}" if roots else ", so it is not an optimizer's"
        wanted = f"{key}.param_groups".lstrip(".")
        raise ValueError(f"the checkpoint in {self.reader.folder} has no {wanted}{advice}")

    def name_of(self, part: Part) -> str:
        """The name that it was saved under, since a tied parameter is saved under only one."""
        return next((name for name in part.names if name in self._group_by_name), part.names[0])

    def unowned_names(self) -> list[str]:
        """Entries of the state that belong to no parameter, such as a step count for the whole optimizer."""
        return [name for name in self.keys_by_name if name not in self._group_by_name]

    def misfit(self, problems: Iterable[str]) -> ValueError:
        lines = "".join(f"\n  {problem}" for problem in problems)
        return ValueError(f"the optimizer state in {self.reader.folder} does not fit this optimizer:{lines}")

    def settings_for(self, optimizer: Optimizer, parts: dict[Tensor, list[Part]]) -> list[dict[str, Any]]:
        """The saved settings of each of the optimizer's groups. Raises unless the groups hold the same parameters."""
        foreign = [p for group in optimizer.param_groups for p in group["params"] if p not in parts]
        if foreign:
            shapes = listing(str(tuple(parameter.shape)) for parameter in foreign)
            raise self.misfit([f"the optimizer has parameters that the model does not, of shapes {shapes}"])
        members = [[self.name_of(part) for p in g["params"] for part in parts[p]] for g in optimizer.param_groups]
        numbers = self._match_groups(members)
        settings = []
        for names, group, number in zip(members, optimizer.param_groups, numbers, strict=True):
            saved = self.groups[number]
            # A newer release may add a flag, but a number that was never saved means another algorithm.
            unsaved = [k for k in optimizer.defaults if k not in saved and not isinstance(group.get(k), bool | None)]
            if unsaved:
                kind = type(optimizer).__name__
                raise self.misfit(
                    [f"{listing(names)}: saved by another optimizer, without {kind}'s {listing(unsaved)}"]
                )
            # An optimizer or a scheduler may add settings as it runs, but not those of torch's algorithms.
            if foreign_settings := [name for name in _ALGORITHM_SETTINGS if name in saved and name not in group]:
                raise self.misfit([f"{listing(names)}: saved by another optimizer, with {listing(foreign_settings)}"])
            settings.append({**group, **{name: _placed_like(group.get(name), value) for name, value in saved.items()}})
            if "param_names" in group:
                settings[-1]["param_names"] = group["param_names"]
        return settings

    def _match_groups(self, members: list[list[str]]) -> list[int]:
        live = {name: number for number, names in enumerate(members) for name in names}
        problems = []
        if missing := [name for name in live if name not in self._group_by_name]:
            problems.append(f"not in the checkpoint: {listing(missing)}")
        if unexpected := [name for name in self._group_by_name if name not in live]:
            problems.append(f"not in the optimizer: {listing(unexpected)}")
        if problems:
            raise self.misfit(problems)
        unmatched = {n: {plain_name(name) for name in group["params"]} for n, group in enumerate(self.groups)}
        numbers = []
        for names in members:
            number = next((n for n, saved_names in unmatched.items() if saved_names == set(names)), None)
            if number is not None:
                numbers.append(number)
                del unmatched[number]
        if unmatched or len(numbers) < len(members):
            moved = [name for name, number in live.items() if number != self._group_by_name[name]]
            counts = f"the checkpoint has {len(self.groups)} groups and the optimizer {len(members)}"
            raise self.misfit([counts, f"in another group: {listing(moved) or 'none'}"])
        return numbers


def _dotted(path: Iterable[str | int]) -> str:
    return ".".join(map(str, path))


def _placed_like(live: Any, saved: Any) -> Any:
    return saved.to(live.device) if isinstance(live, Tensor) and isinstance(saved, Tensor) else saved


def assign(tree: Any, location: Location, value: Any) -> Any:
    """Put `value` at `location` in nested dicts and lists, creating them on the way. Returns the tree."""
    if not location:
        return value
    step: Any = location[0]
    if isinstance(step, int):
        tree = tree if isinstance(tree, list) else []
        tree.extend([None] * (step + 1 - len(tree)))
        tree[step] = assign(tree[step], location[1:], value)
    else:
        tree = tree if isinstance(tree, dict) else {}
        step = next((key for key in tree if str(key) == step), step)  # Saving turned every key into a string.
        tree[step] = assign(tree.get(step), location[1:], value)
    return tree
