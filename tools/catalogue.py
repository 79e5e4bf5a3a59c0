"""Writes docs/fixes.md from the fixes' records."""

from pathlib import Path

from safe_modules.fixes import CATALOGUE, REPAIRED, TESTED_RELEASES
from staging.pages import NO_DIFF, REPORTED, escaped

PAGE = Path(__file__).parents[1] / "docs" / "fixes.md"
HEAD = """# Fixes

<!-- `make docs` writes this page from the records in src/safe_modules/fixes. -->

`safe-modules explain ID` prints one of these, and `safe-modules doctor ID` reproduces it on your installation. The
affected releases are those on which [its repro was run](support.md).
"""


def section(fix):
    staged = f"../patches/{fix.library}/{fix.fault}"
    upstream = [escaped(NO_DIFF.getline(fix.id, "why", fallback="")) or f"[The diff]({staged}.patch)."]
    upstream += [f"[The bug report]({staged}.md)."] if fix in REPORTED else []
    facts = {
        "Cause": escaped(fix.cause),
        "Remedy": escaped(fix.remedy),
        "Kind": ", ".join(fix.kinds) and f"{', '.join(fix.kinds)}; added in {fix.added_in}",
        "Affects": fix.affected,
        "Wraps": ", ".join(dict.fromkeys(f"`{hook.target}`" for hook in fix.hooks)),
        "Upstream": " ".join([*(f"<{link}>" for link in fix.links), *upstream]),
    }
    lines = "".join(f"- **{name}:** {text}\n" for name, text in facts.items() if text)
    return f"\n### `{fix.id}`\n\n{escaped(fix.symptom)}\n\n{lines}"


def page():
    parts = {library: [fix for fix in CATALOGUE if fix.library == library] for library in TESTED_RELEASES}
    parts["Repaired upstream, and not patched"] = REPAIRED
    return HEAD + "".join(f"\n## {title}\n" + "".join(map(section, fixes)) for title, fixes in parts.items())


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
