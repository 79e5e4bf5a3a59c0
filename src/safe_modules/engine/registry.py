"""The fixes of this process: which are selected, and which of their wrappers are in place."""

from __future__ import annotations

import contextlib
import os
import sys
from _thread import RLock  # `threading` is slow to import.
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from safe_modules._runtime import events, job
from safe_modules.engine.fix import Fix, Hook, Names
from safe_modules.engine.imports import ImportWatcher
from safe_modules.engine.installation import Installation
from safe_modules.engine.site import Link, Replacements, Site, rebind_aliases
from safe_modules.engine.status import Entry, Status, remembered_release
from safe_modules.engine.upstream import release_numbers


class Registry:
    main: ClassVar[Registry]
    """The one that `patch_all()` drives."""

    def __init__(
        self,
        fixes: Sequence[Fix],
        tested_releases: Mapping[str, Sequence[str]],
        companions: Sequence[Fix] = (),
        version: str = "0",
    ) -> None:
        """A companion is no fix of its own. It is on whenever any fix of its library is, innermost, and unlisted.
        Its library may be "all".
        """
        self.fixes, self.version = fixes, version
        self._listed = [Installation(fix) for fix in fixes]
        self._companions = [Installation(fix) for fix in companions]
        self._installations = self._companions + self._listed
        self._stand_down = {
            each: lambda error, each=each: self._meet_trouble(each, error) for each in self._installations
        }
        self._tested_releases = tested_releases
        self._sites: dict[str, Site] = {}
        self._watcher = ImportWatcher(self._on_import)
        self._lock = RLock()  # Any thread may import a library.
        self._strict = False
        self._ids_by_name = {"all": {fix.id for fix in fixes}}
        for library in tested_releases:
            self._ids_by_name[library] = {fix.id for fix in fixes if fix.library == library}
        self._ids_by_name.update({fix.id: {fix.id} for fix in fixes})
        numbers = {release: release_numbers(release) for release in {version, *(fix.added_in for fix in fixes)}}
        self._releases = sorted(numbers, key=numbers.__getitem__)
        for release in self._releases:
            self._ids_by_name[release] = {fix.id for fix in fixes if numbers[fix.added_in] <= numbers[release]}

    def allowed(self) -> set[str]:
        """The ids that the environment lets be turned on."""
        names = os.environ.get("SAFE_MODULES_ONLY", "").replace(",", " ").strip()
        only = self.select(names or "all", "SAFE_MODULES_ONLY")
        return only - self.select(os.environ.get("SAFE_MODULES_DISABLE", ""), "SAFE_MODULES_DISABLE")

    def select(self, names: str | Iterable[str], source: str) -> set[str]:
        """The ids that `names` stand for. `source` says, in an error, where the names came from."""
        selected: set[str] = set()
        for text in [names] if isinstance(names, str) or not isinstance(names, Iterable) else names:
            if not isinstance(text, str):
                raise TypeError(f"{source} takes fix ids as strings, not {text!r}")
            for name in text.replace(",", " ").split():
                if name.lower() not in self._ids_by_name and name[0].isdigit():
                    releases = ", ".join(self._releases)
                    raise ValueError(f"unknown release {name!r} in {source}; this safe_modules knows {releases}")
                if name.lower() not in self._ids_by_name:
                    raise ValueError(f"unknown fix {name!r} in {source}; did you mean {self._nearest(name)!r}?")
                selected |= self._ids_by_name[name.lower()]
        return selected

    def _nearest(self, name: str) -> str:
        import difflib

        return difflib.get_close_matches(name.lower()[:200], self._ids_by_name, n=1, cutoff=0)[0]

    def patch(self, only: str | Iterable[str], exclude: str | Iterable[str] = (), strict: bool = False) -> None:
        """`patch_all`, which heeds the environment."""
        selected = self.select(only, "only") & self.allowed()
        selected -= self.select(exclude, "exclude")
        strict = job.is_on("SAFE_MODULES_STRICT") or strict
        job.is_on(job.STOP_VARIABLE)  # A wrong value is refused now, and not when a watcher finds a fault.
        if folder := os.environ.get("SAFE_MODULES_REPORT", "").strip():
            self._keep_report(folder)
        self.take_over(selected, strict)

    def _keep_report(self, folder: str) -> None:
        from safe_modules._runtime.report import JobReport

        with contextlib.suppress(FileNotFoundError):  # The working directory is gone, so the first write will warn.
            # For the processes that this one starts, from whichever working directory.
            folder = os.environ["SAFE_MODULES_REPORT"] = os.path.abspath(os.path.expanduser(folder))
        report = vars(sys).get("_safe_modules_report")  # An earlier copy of the package may have begun it.
        if report is None or report.folder != folder:
            report = vars(sys)["_safe_modules_report"] = JobReport(folder, self.describe)
        events.job_report, report.describe = report, self.describe

    def take_over(self, selected: set[str], strict: bool) -> None:
        """A notebook may drop the package from `sys.modules` and import it anew. Only one copy may be on."""
        previous = vars(sys).get("_safe_modules_registry", self)
        if previous is not self:
            previous.apply(set(), strict=False)
        vars(sys)["_safe_modules_registry"] = self
        self.apply(selected, strict)

    def apply(self, selected: set[str], strict: bool) -> None:
        """Turn on the selected fixes and turn off the others."""
        with self._lock:
            self._strict = strict
            for each in self._listed:
                each.select(each.fix.id in selected)
            for each in self._companions:
                served = {fix.id for fix in each.fix.serves} or self._ids_by_name[each.fix.library]
                each.select(not selected.isdisjoint(served))
            chosen = [each for each in self._installations if each.is_selected]
            self._watcher.watch({module for each in chosen for module in each.modules})
            self._leave_sites({path for path, site in self._sites.items() if not site.is_live()})
            self._advance(chosen)

    def _on_import(self, module: str) -> None:
        with self._lock:
            waiting = [each for each in self._installations if each.is_selected and module in each.modules]
            # If it has sites already, it was reloaded.
            self._leave_sites({path for path, site in self._sites.items() if site.links[0].hook.module == module})
            for each in waiting:
                each.forget(lambda wanted: wanted.module == module)
            self._advance(waiting, module)

    def _leave_sites(self, paths: set[str]) -> None:
        """For targets that have been replaced. What stands there now is checked and wrapped afresh."""
        if paths:
            replacements: Replacements = {}
            sites = [self._sites.pop(path) for path in paths]
            for site in sites:
                site.run((), replacements)
            rebind_aliases(replacements)
            for each in self._installations:
                each.forget(lambda wanted: isinstance(wanted, Hook) and wanted.path in paths)

    def _advance(self, installations: list[Installation], just_imported: str | None = None) -> None:
        """A fix that cannot apply must not break the user's import, nor keep the other fixes off."""
        failures = []
        known: set[Names | str] = set()
        for each in installations:
            try:
                each.advance(just_imported, known)
                for hook in each.hooks():
                    if hook.path not in self._sites:
                        self._sites[hook.path] = Site(hook)
                    self._sites[hook.path].prepare(hook)
            except Exception as error:
                message = (
                    f"cannot apply to the installed libraries, and is off: {each.give_up(error)}. {_risk(each.fix)}"
                    "Use a release that safe_modules has been tested with, or a newer safe_modules."
                )
                failures.append((each.fix, message, error))
        self._link()
        events.refresh_report()
        for fix, message, cause in failures:
            if self._strict:
                raise RuntimeError(events.labelled(fix.id, message)) from cause
            fix.tell(message)

    def _link(self) -> None:
        """Make each site run the wrappers of the fixes that are on."""
        links: dict[str, list[Link]] = {path: [] for path in self._sites}
        for each in self._installations:
            each.register_callbacks(self._stand_down[each])
            for hook in each.hooks():
                is_guarded = hook.is_guarded and not each.fix.acts_together
                links[hook.path].append(Link(hook, self._stand_down[each] if is_guarded else None))
        replacements: Replacements = {}
        sites = dict(self._sites)  # Keeps the replaced functions alive, whose ids the sweep goes by.
        for path, site in sites.items():
            links[path].sort(key=lambda link: link.hook.outermost)
            if links[path] != site.links:
                site.run(links[path], replacements)
            if not links[path]:
                del self._sites[path]
        rebind_aliases(replacements)

    def _meet_trouble(self, installation: Installation, error: Exception) -> None:
        import traceback

        *_, (frame, line) = traceback.walk_tb(error.__traceback__)
        with self._lock:
            reason = installation.give_up(error)
            self._link()
        installation.fix.tell(
            f"met something unexpected and is off from now on; the job goes on as it would without this fix. "
            f"{_risk(installation.fix)}Please report it: {reason} ({frame.f_code.co_filename}, line {line})"
        )

    def status(self) -> Status:
        with self._lock:
            entries = []
            for each in self._listed:
                state, detail = each.state(
                    lambda hook: hook.path not in self._sites or self._sites[hook.path].is_live()
                )
                detail = events.gap(each.fix.id) if state == "active" else detail
                entries.append(Entry(each.fix.id, state, events.count(each.fix.id), detail))
        return Status(entries, self._tested_releases)

    def describe(self) -> dict[str, Any]:
        """For the job's report."""
        entries = self.status()
        releases = {name: remembered_release(name, name in sys.modules) for name in self._tested_releases}
        return {
            "versions": {"safe_modules": self.version, "python": sys.version.partition(" ")[0], **releases},
            "states": {entry.id: entry.state for entry in entries},
            "details": {entry.id: entry.detail for entry in entries if entry.detail},
        }


def _risk(fix: Fix) -> str:
    """What a job without the fix is open to, if it would not be told. A fault that raises speaks for itself."""
    if not fix.kinds or ((fix.log_lines or fix.shared_lines) and not fix.changes_results and fix.kinds != ("warns",)):
        return ""
    if fix.kinds == ("warns",):
        return f"This fault will not be pointed out: {fix.symptom} "
    return f"This job's results may now be wrong with no error, unless upstream has repaired this fault: {fix.symptom} "
