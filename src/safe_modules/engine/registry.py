"""The fixes of this process: which are selected, and where each stands."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from safe_modules.engine import aliases, interventions
from safe_modules.engine.fix import Fix
from safe_modules.engine.imports import ImportWatcher
from safe_modules.engine.installation import Installation
from safe_modules.engine.status import Entry, Status


class Registry:
    def __init__(self, fixes: Sequence[Fix], tested_releases: Mapping[str, Sequence[str]]) -> None:
        self._installations = {fix.id: Installation(fix) for fix in fixes}
        self._tested_releases = tested_releases
        self._watcher = ImportWatcher(self._on_import)
        self._strict = False
        self._ids_by_name = {"all": set(self._installations)}
        for library in tested_releases:
            self._ids_by_name[library] = {fix.id for fix in fixes if fix.library == library}
        self._ids_by_name.update({fix.id: {fix.id} for fix in fixes})

    def select(self, names: str | Iterable[str], source: str) -> set[str]:
        """The ids that `names` stand for. `source` says, in an error, where the names came from."""
        selected: set[str] = set()
        for text in [names] if isinstance(names, str) or not isinstance(names, Iterable) else names:
            if not isinstance(text, str):
                raise TypeError(f"{source} takes fix ids as strings, not {text!r}")
            for name in text.replace(",", " ").split():
                if name.lower() not in self._ids_by_name:
                    raise ValueError(f"unknown fix {name!r} in {source}; did you mean {self._nearest(name)!r}?")
                selected |= self._ids_by_name[name.lower()]
        return selected

    def _nearest(self, name: str) -> str:
        import difflib

        return difflib.get_close_matches(name.lower()[:200], self._ids_by_name, n=1, cutoff=0)[0]

    def apply(self, selected: set[str], strict: bool) -> None:
        """Turn on the selected fixes and turn off the others."""
        self._strict = strict
        failures = []
        for fix_id, installation in reversed(self._installations.items()):  # Two fixes may wrap one target.
            if fix_id not in selected:
                installation.turn_off()
        for fix_id, installation in self._installations.items():
            try:
                if fix_id in selected:
                    installation.turn_on(strict)
            except RuntimeError as error:  # A caller that catches it still gets the other fixes.
                failures.append(error)
        aliases.rebind()
        self._watcher.watch({name for each in self._installations.values() for name in each.watched_modules()})
        if failures:
            raise failures[0]

    def _on_import(self, module: str) -> None:
        try:
            for installation in self._installations.values():
                installation.on_import(module, self._strict)
        finally:
            aliases.rebind()

    def status(self) -> Status:
        entries = []
        for fix_id, installation in self._installations.items():
            state, detail = installation.state()
            entries.append(Entry(fix_id, state, interventions.count(fix_id), detail))
        return Status(entries, self._tested_releases)
