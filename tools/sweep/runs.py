"""A run of the repros on one set of releases. Its file in support/ says how to repeat it, and what came out."""

import dataclasses
import json
import os
import subprocess
from pathlib import Path

from safe_modules.engine.status import installed_release
from safe_modules.fixes import CATALOGUE

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "support"
LIBRARIES = ("torch", "deepspeed", "accelerate", "transformers", "peft", "datasets")
ONLY_IN_THE_STACKS = ("lightning",)

FIXED, NOT_NEEDED, NOT_JUDGED = "fixed", "not needed", "not judged"
IDLE, OFF, FAILS = "on, though its repro finds no fault", "off, or incompatible", "fails"
PROBLEMS = (IDLE, OFF, FAILS)

_RELEASES = f"""
import importlib.metadata, importlib.util, json, platform
names = [*{(*LIBRARIES, "torchao")}, *filter(importlib.util.find_spec, {ONLY_IN_THE_STACKS})]
releases = {{name: importlib.metadata.version(name).partition("+")[0] for name in names}}
print(json.dumps({{"python": platform.python_version()}} | releases))
"""


@dataclasses.dataclass
class Run:
    name: str
    """A stack in constraints/, or any other name for a run that has `pins`."""

    python: str = ""
    pins: list[str] = dataclasses.field(default_factory=list)
    day: str = ""
    """Whatever is not pinned is the newest release before this date."""

    libraries: list[str] = dataclasses.field(default_factory=lambda: list(LIBRARIES))
    """Those whose fixes' repros it runs. Of the other fixes it checks only that they are compatible."""

    releases: dict[str, str] = dataclasses.field(default_factory=dict)
    outcomes: dict[str, str] = dataclasses.field(default_factory=dict)
    reasons: dict[str, str] = dataclasses.field(default_factory=dict)
    """Why a fix was not judged, or what its problem is."""

    def spared(self):
        return {fix_id for fix_id, outcome in self.outcomes.items() if outcome == NOT_NEEDED}

    def save(self):
        (FOLDER / f"{self.name}.json").write_text(json.dumps(dataclasses.asdict(self), indent=1) + "\n")

    def measure(self, ids, with_nvme):
        """Renews the outcomes of these fixes."""
        python = self._environment()
        self.releases = _json_from(python, "-c", _RELEASES)
        states = {row["id"]: row for row in _json_from(python, "-m", "safe_modules", "list", "--json")}
        # Their op takes minutes to build for each environment.
        chosen = [
            each for each in ids if each.partition(".")[0] in self.libraries and (with_nvme or ".nvme-" not in each)
        ]
        rows = _json_from(python, "-m", "safe_modules", "doctor", "--json", *chosen) if chosen else []
        found = {each: (OFF, states[each]["detail"]) for each in ids if states[each]["state"] == "incompatible"}
        found |= {row["id"]: _outcome(states[row["id"]], row) for row in rows}
        earlier = {each: (outcome, self.reasons.get(each, "")) for each, outcome in self.outcomes.items()}
        kept = {each: pair for each, pair in earlier.items() if not (each in ids and pair[0] == OFF)} | found
        self.outcomes = {fix.id: kept[fix.id][0] for fix in CATALOGUE if fix.id in kept}
        self.reasons = {each: kept[each][1] for each in self.outcomes if kept[each][1]}

    def _environment(self):
        if not self.pins:
            subprocess.run(["make", "--silent", "install", f"STACK={self.name}"], cwd=ROOT, check=True)
            return ROOT / (".venv" if self.name == "current" else f".venv-{self.name}") / "bin/python"
        folder, recipe = ROOT / "build/sweep" / self.name, json.dumps([self.python, self.pins, self.day])
        if not (folder / "recipe").exists() or (folder / "recipe").read_text() != recipe:
            torch = dict(pin.split("==") for pin in self.pins).get("torch", "")
            wanted = ["--exclude-newer", self.day, *self.pins, *LIBRARIES, "torchao", "-e", "."]
            subprocess.run(["tools/environment.sh", folder, self.python, torch, *wanted], cwd=ROOT, check=True)
            (folder / "recipe").write_text(recipe)
        return folder / "bin/python"


def recorded():
    return [named(path.stem) for path in sorted(FOLDER.glob("*.json"))]


def named(name):
    return Run(**json.loads((FOLDER / f"{name}.json").read_text()))


def on_the_installed_releases():
    """`None` on releases that have not been swept together, as under `make test-latest`."""
    installed = {name: (installed_release(name) or "").partition("+")[0] for name in LIBRARIES}
    whole = (run for run in recorded() if set(run.libraries) >= set(LIBRARIES))
    return next((run for run in whole if installed.items() <= run.releases.items()), None)


def _outcome(listed, diagnosis):
    state, result = listed["state"], diagnosis["result"]
    figures = f"unpatched: {diagnosis['stock']}; patched: {diagnosis['patched']}"
    if state not in ("active", "not needed"):
        return OFF, f"{listed['detail']}; {figures}"
    if result == "not affected":
        return (NOT_NEEDED, "") if state == "not needed" else (IDLE, figures)
    if result.startswith("skipped: "):
        return NOT_JUDGED, result.removeprefix("skipped: ")
    return (FIXED, "") if result == "fault present, fixed" and state == "active" else (FAILS, f"{state}; {figures}")


def _json_from(*command):
    """Both commands exit with 1 when they find a problem, and still print their report."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "SAFE_MODULES"))}
    variables |= {"DS_ACCELERATOR": "cpu", "TORCH_EXTENSIONS_DIR": str(command[0].parents[1] / "torch_extensions")}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    if not done.stdout:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return json.loads(done.stdout)
