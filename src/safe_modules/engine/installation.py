"""The life of one fix in this process."""

from __future__ import annotations

import sys

from safe_modules.engine.fix import Fix, Hook
from safe_modules.engine.imports import submodule_exists
from safe_modules.engine.interventions import warn
from safe_modules.engine.site import Site, TargetChanged, TargetMissing
from safe_modules.engine.status import State


class Installation:
    def __init__(self, fix: Fix) -> None:
        self.fix = fix
        self._selected = False
        self._sites: dict[Hook, Site] = {}
        self._absent: dict[Hook, str] = {}
        self._needed: bool | None = None
        self._problem: str | None = None
        self._warned = False

    def turn_on(self, strict: bool) -> None:
        self._selected = True
        self._problem = None
        self._absent.clear()
        self._drop([hook for hook, site in self._sites.items() if not site.is_live()])
        self._advance(strict)

    def turn_off(self) -> None:
        self._selected = False
        self._needed = None
        self._drop(list(self._sites))

    def on_import(self, module: str, strict: bool) -> None:
        if self._selected and self._problem is None and module in self.watched_modules():
            self._drop([hook for hook in self._sites if hook.module == module])  # It was reloaded.
            self._advance(strict, just_imported=module)

    def watched_modules(self) -> set[str]:
        """Each hook's module, and its package: a module that upstream removed is never imported."""
        modules = {hook.module for hook in self.fix.hooks} if self._selected else set()
        return modules | {module.partition(".")[0] for module in modules}

    def state(self) -> tuple[State, str]:
        if not self._selected:
            return "disabled", ""
        if self._problem is not None:
            return "incompatible", self._problem
        if self._needed is False:
            return "not needed", ""
        for hook, site in self._sites.items():
            if not site.is_live():
                return "displaced", f"another patcher replaced {hook.path}"
        if self._sites and sys.modules.get(self.fix.library) is not None:
            return "active", ""
        return "pending", ""

    def _drop(self, hooks: list[Hook]) -> None:
        for hook in hooks:
            self._sites.pop(hook).remove()

    def _advance(self, strict: bool, just_imported: str | None = None) -> None:
        """Install every hook whose module is there. A failure must not break the user's import."""
        try:
            for hook in self.fix.hooks:
                if hook not in self._sites and hook not in self._absent and self._needed is not False:
                    self._install(hook, just_imported)
            if len(self._absent) == len(self.fix.hooks):
                if not self.fix.only_where_targets_exist:
                    raise TargetMissing("; ".join(self._absent.values()))
                self._needed = False
        except Exception as error:
            self._drop(list(self._sites))
            expected = isinstance(error, (TargetMissing, TargetChanged))
            self._problem = str(error) if expected else f"{type(error).__name__}: {error}"
            message = f"[{self.fix.id}] cannot apply to this {self.fix.library}, and is off: {self._problem}"
            if strict:
                raise RuntimeError(f"safe_modules: {message}") from error
            if not self._warned:
                self._warned = True
                warn(message)

    def _install(self, hook: Hook, just_imported: str | None) -> None:
        try:
            if not _has_run(hook.module, just_imported):
                if _has_run(hook.module.partition(".")[0], just_imported) and not submodule_exists(hook.module):
                    raise TargetMissing(f"{hook.module} does not exist")
                return
            site = Site(hook)
        except TargetMissing as error:
            if not hook.optional:
                raise
            self._absent[hook] = str(error)
            return
        if hook is self.fix.hooks[0] and self.fix.is_needed is not None:
            self._needed = self.fix.is_needed()
            if not self._needed:
                self._drop(list(self._sites))
                return
        site.install()
        self._sites[hook] = site


def _has_run(name: str, just_imported: str | None) -> bool:
    """A module is in `sys.modules` from the first line of its body, when its functions do not exist yet."""
    module = sys.modules.get(name)
    if module is None:
        return False
    return name == just_imported or not getattr(getattr(module, "__spec__", None), "_initializing", False)
