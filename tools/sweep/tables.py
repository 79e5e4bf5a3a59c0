"""Writes what the runs in support/ show: docs/support.md, and the releases that the package knows."""

import collections
import itertools
import json
import re
import textwrap

from safe_modules.engine.upstream import release_numbers
from safe_modules.fixes import CATALOGUE, SUBJECT_OF
from sweep.runs import FIXED, IDLE, LIBRARIES, NOT_JUDGED, NOT_NEEDED, ONLY_IN_THE_STACKS, PROBLEMS, ROOT, recorded

_HEAD = """# Supported releases

<!-- `make docs` writes this page from the runs in support/. -->

Each fault's repro has been run, unpatched and patched, on the releases below, on CPU ranks. This page claims no other
release. Those are labelled "untested", and get every fix whose targets they have: `safe-modules list` shows which, and
`safe-modules doctor` tries them on your installation. [The catalogue](fixes.md) has each fault's releases.

A cell counts the fixes for that library and subject:

- *Fixed:* the release has the fault, and the fix works.
- *Not needed:* the repro finds no fault, and the fix stays off.
- *Not judged:* the fix is compatible, but its repro [could not run](#not-judged) or was not tried. The NVMe repros
  are tried on few releases, since each has to compile first.
"""


def outcomes_by_release(fix, runs):
    """A fault may depend on another library too, so of several runs on one release, the most telling stands."""
    order = (*PROBLEMS, FIXED, NOT_NEEDED, NOT_JUDGED)
    found = collections.defaultdict(list)
    for run in (run for run in runs if fix.library in run.libraries or fix.id in run.outcomes):
        found[run.releases[fix.library]].append(run.outcomes.get(fix.id, NOT_JUDGED))
    return {release: min(found[release], key=order.index) for release in sorted(found, key=release_numbers)}


def affected(fix, runs):
    judged = [pair for pair in outcomes_by_release(fix, runs).items() if pair[1] != NOT_JUDGED]
    spans = {False: [], True: []}
    for is_spared, pairs in itertools.groupby(judged, lambda pair: pair[1] in (NOT_NEEDED, IDLE)):
        first, *others = (release for release, _ in pairs)
        spans[is_spared].append(f"{first} to {others[-1]} ({len(others) + 1} run)" if others else first)
    having, spared = (", ".join(spans[each]) for each in (False, True))
    return f"{fix.library} {having or 'in no release that was run'}" + (spared and f"; not {spared}")


def tested_releases(library, runs):
    return sorted({run.releases[library] for run in runs if library in run.libraries}, key=release_numbers)


def module(runs):
    lines = ['"""What the sweep of releases has shown. `make docs` writes this file from the runs in support/."""', ""]
    lines += ['# Any other is labelled "untested", and patched all the same.', "TESTED_RELEASES = {"]
    for library in sorted([*LIBRARIES, *ONLY_IN_THE_STACKS]):
        releases = [f'"{each}",' for each in tested_releases(library, runs)]
        if len(releases) == 1:  # As ruff lays it out.
            lines += [f'    "{library}": ({releases[0]}),']
        else:
            lines += [f'    "{library}": (', *(f"        {each}" for each in releases), "    ),"]
    lines += ["}", "", "AFFECTED = {"]
    lines += [f'    "{fix.id}": {json.dumps(affected(fix, runs))},' for fix in CATALOGUE]
    return "\n".join([*lines, "}", ""])


def _table(heads, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (heads, ["---"] * len(heads), *rows))


def _cell(outcomes):
    counts = collections.Counter(outcomes)
    return ", ".join(f"{counts[each]} {each}" for each in (FIXED, NOT_NEEDED, NOT_JUDGED, *PROBLEMS) if counts[each])


def _library_table(library, runs):
    subjects = collections.defaultdict(list)
    for fix in (fix for fix in CATALOGUE if fix.library == library):
        subjects[SUBJECT_OF[fix.id]].append(outcomes_by_release(fix, runs))
    names = sorted(subjects)
    rows = [
        [f"{library} {release}", *(_cell(each.get(release, NOT_JUDGED) for each in subjects[name]) for name in names)]
        for release in tested_releases(library, runs)
    ]
    return f"\n## {library}\n\n" + _table(["Release", *names], rows)


def _not_judged(runs):
    ids = collections.defaultdict(list)
    for run in runs:
        for fix_id, reason in run.reasons.items():
            words = textwrap.shorten(re.sub(r"[|`]|RankFailure: rank \d+: ", "", reason), 200)
            ids[run.name, words].append(f"`{fix_id}`")
    rows = [[f"`{name}`", ", ".join(each), f"`{reason}`"] for (name, reason), each in ids.items()]
    return "\n## Not judged\n\n" + _table(["Run", "Fixes", "What `doctor` says"], rows)


def _row_of(run):
    releases = (run.releases[name] if name in run.libraries else f"({run.releases[name]})" for name in LIBRARIES)
    return [f"`{run.name}`", run.releases["python"], *releases]


def page(runs):
    by_age = sorted(runs, key=lambda run: [release_numbers(run.releases[name]) for name in ("transformers", "torch")])
    rows = map(_row_of, by_age)
    note = "For a release in brackets, the run checked only that its library's fixes are compatible.\n\n"
    parts = [
        _HEAD,
        *(_library_table(library, runs) for library in (*LIBRARIES, *ONLY_IN_THE_STACKS)),
        _not_judged(runs),
    ]
    return "".join([*parts, "\n## The runs\n\n", note, _table(["Run", "Python", *LIBRARIES], rows)])


def files():
    runs = [run for run in recorded() if run.releases]
    return {ROOT / "docs/support.md": page(runs), ROOT / "src/safe_modules/fixes/_releases.py": module(runs)}


def write():
    for path, text in files().items():
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    write()
