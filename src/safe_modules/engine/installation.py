"""Where one fix stands in this process: which of its hooks may be installed, or why none may."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine import upstream
from safe_modules.engine.fix import Callback, Fix, Hook, Names
from safe_modules.engine.imports import has_run, submodule_exists
from safe_modules.engine.site import guarded_listener
from safe_modules.engine.status import State


class Installation:
    def __init__(self, fix: Fix) -> None:
        self.fix = fix
        self.is_selected = False
        wanted: tuple[Hook | Names, ...] = (*fix.hooks, *fix.relies_on)
        modules = {each.module for each in wanted}
        self.modules = modules | {module.partition(".")[0] for module in modules}
        """Those that it waits for, and their packages: a module that upstream removed is never imported."""
        self._found: set[Hook | Names] = set()
        self._absent: dict[Hook | Names, str] = {}
        self._is_needed = True
        self._problem: str | None = None
        self._handles: dict[Callback, Any] = {}

    def select(self, is_selected: bool) -> None:
        """Whatever kept the fix off is looked at again."""
        if not (is_selected and self.is_selected) or self._problem is not None or not self._is_needed:
            self._found.clear()
        self._absent.clear()
        self.is_selected, self._is_needed, self._problem = is_selected, True, None

    def forget(self, is_outdated: Callable[[Hook | Names], bool]) -> None:
        self._found = {each for each in self._found if not is_outdated(each)}

    def hooks(self) -> list[Hook]:
        """Those that should be installed now."""
        return [hook for hook in self.fix.hooks if hook in self._found] if self._is_on() else []

    def _is_on(self) -> bool:
        return self.is_selected and self._is_needed and self._problem is None

    def register_callbacks(self, stand_down: Callable[[Exception], None]) -> None:
        """A fix that stands down only falls silent: the library may be in the middle of calling its listeners."""
        self.fix.stand_down = stand_down if self._is_on() else None
        while self._handles and not self.is_selected:
            self._handles.popitem()[1].remove()
        for callback in self.fix.callbacks if self._is_on() else ():
            if callback.register in self._found and callback not in self._handles:
                register = getattr(sys.modules[callback.register.module], callback.register.names)
                self._handles[callback] = register(guarded_listener(callback.listener, self._is_on, stand_down))

    def advance(self, just_imported: str | None, known: set[Names | str]) -> None:
        """Check all that lies in the modules which have run. Raises if the fix cannot apply.

        `known` has the names, and the modules yet to be imported, that other fixes have just found to exist.
        """
        if not self.is_selected or not self._is_needed or self._problem is not None:
            return
        was_probed = self._can_be_probed()
        wanted: tuple[Hook | Names, ...] = (*self.fix.hooks, *self.fix.relies_on)
        for each in wanted:
            if each not in self._found and each not in self._absent:
                self._look_for(each, just_imported, known)
        if all(hook in self._absent for hook in self.fix.entry):
            if not self.fix.only_where_targets_exist:
                raise upstream.Missing("; ".join(self._absent[hook] for hook in self.fix.entry))
            self._is_needed = False
        elif self.fix.is_needed is not None and self._can_be_probed() and not was_probed:
            self._is_needed = self.fix.is_needed()

    def _can_be_probed(self) -> bool:
        module = self.fix.probed_module
        return self._has_entry() and (module is None or any(each.module == module for each in self._found))

    def _has_entry(self) -> bool:
        return not self._found.isdisjoint(self.fix.entry)

    def _look_for(self, wanted: Hook | Names, just_imported: str | None, known: set[Names | str]) -> None:
        try:
            if has_run(wanted.module, just_imported):
                if isinstance(wanted, Hook):
                    if wanted.only_in_range and upstream.may_be_missing(wanted):
                        raise upstream.Missing(f"{wanted.path} is not wrapped on this release")
                    upstream.check_target(wanted)
                # Looking for a name that is not there takes the longest.
                elif wanted not in known and not upstream.may_be_missing(wanted):
                    upstream.check_names(wanted)
                    known.add(wanted)
                self._found.add(wanted)
            elif wanted.module not in known and has_run(wanted.module.partition(".")[0], just_imported):
                if not submodule_exists(wanted.module):
                    raise upstream.Missing(f"{wanted.module} does not exist")
                known.add(wanted.module)
        except upstream.Missing as error:
            if not upstream.may_be_missing(wanted):
                raise
            self._absent[wanted] = str(error)

    def give_up(self, error: Exception) -> str:
        """Returns the reason."""
        is_expected = isinstance(error, upstream.Missing | upstream.Changed)
        self._problem = str(error) if is_expected else f"{type(error).__name__}: {error}"
        return self._problem

    def state(self, is_live: Callable[[Hook], bool]) -> tuple[State, str]:
        if not self.is_selected:
            return "disabled", ""
        if self._problem is not None:
            return "incompatible", self._problem
        if not self._is_needed:
            return "not needed", ""
        for hook in self.hooks():
            if not is_live(hook):
                return "displaced", f"another patcher replaced {hook.path}"
        return "active" if self._has_entry() and sys.modules.get(self.fix.library) is not None else "pending", ""
