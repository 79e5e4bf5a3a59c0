"""The pages in patches/ that are generated: the bug reports, and the README's two tables."""

import configparser
import re
import textwrap

from safe_modules.fixes import CATALOGUE, TESTED_RELEASES
from safe_modules.repro import load_repro
from staging.bundle import standalone_script
from staging.diff import PATCHES, Mistake, all_diffs
from staging.release import installed_release
from staging.running import reproduce

NO_DIFF = configparser.ConfigParser(interpolation=None, converters={"line": lambda text: " ".join(text.split())})
NO_DIFF.read(PATCHES / "no-diff.ini", encoding="utf-8")
REPORTED = [fix for fix in CATALOGUE if NO_DIFF.has_option(fix.id, "title")]
README = PATCHES / "README.md"
_TABLES = "<!-- `make docs` writes the rest of this page. -->\n"


def escaped(text):
    """Our records are plain text, with code in backticks here and there."""
    return re.sub(r"`[^`]*`|[_*<|]", lambda found: found[0] if len(found[0]) > 1 else f"\\{found[0]}", text)


def report_path(fix):
    return PATCHES / fix.library / f"{fix.fault}.md"


def script_of(fix):
    return standalone_script(load_repro(fix.id))


def report(fix, script, output):
    libraries = [name for name in TESTED_RELEASES if re.search(rf"^ *(from|import) {name}\b", script, re.MULTILINE)]
    releases = ", ".join(f"{name} {installed_release(name)}" for name in libraries)
    links = "".join(f"- {link}\n" for link in fix.links)
    parts = [
        f"# {escaped(NO_DIFF.getline(fix.id, 'title'))}",
        "<!-- `make docs` writes this page from the fault's record and its repro. -->",
        f"{escaped(fix.symptom)} Seen in {fix.affected}.",
        f"**Cause.** {escaped(fix.cause)}",
        f"**Proposal.** {escaped(NO_DIFF.getline(fix.id, 'proposal'))}",
        "## Reproduction",
        f"**Expected.** {escaped(' '.join(load_repro(fix.id).__doc__.split()))}",
        f"**Actual.** On the CPU, with {releases}, `CUDA_VISIBLE_DEVICES= python repro.py` ends with:",
    ]
    prose = "".join(f"{_wrapped(part)}\n\n" for part in parts)
    return f"{prose}```text\n{output}```\n\n```python\n{script}```\n" + (links and f"\n## Related\n\n{links}")


def _wrapped(text):
    return text if text.startswith("#") else textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False)


def recorded_output(fix):
    page = report_path(fix).read_text(encoding="utf-8") if report_path(fix).exists() else ""
    found = re.search(r"^```text\n(.*?)```$", page, re.MULTILINE | re.DOTALL)
    return found[1] if found else ""


def is_current(fix, script):
    path = report_path(fix)
    return path.exists() and path.read_text(encoding="utf-8") == report(fix, script, recorded_output(fix))


def _status(message):
    if merged := message.header("Applied-Upstream"):
        return f"merged: {merged}"
    return "not sent" if (where := message.header("Forwarded")) == "no" else f"sent: {where}"


def _short_link(url):
    found = re.fullmatch(r"https://github\.com/[^/]+/([^/]+)/\w+/(\d+)", url or "")
    return f"[{found[1]}#{found[2]}]({url})" if found else url


def readme():
    diffs = "".join(
        f"| [`{diff.id}`]({diff.path.relative_to(PATCHES)}) | {escaped(diff.message.subject)} | {diff.release} "
        f"| {_short_link(diff.message.header('Bug'))} | {_status(diff.message)} |\n"
        for diff in all_diffs()
    )
    reports = "".join(
        f"| [`{fix.id}`]({report_path(fix).relative_to(PATCHES)}) | {escaped(NO_DIFF.getline(fix.id, 'why'))} |\n"
        for fix in REPORTED
    )
    return (
        f"{README.read_text(encoding='utf-8').partition(_TABLES)[0]}{_TABLES}\n"
        f"## Diffs\n\n| Fix | Pull request | Applies to | Report | Status |\n|---|---|---|---|---|\n{diffs}\n"
        f"## Bug reports\n\n| Fix | Why it is no diff |\n|---|---|\n{reports}"
    )


def write():
    """A report's script is run only if its page has changed."""
    for fix in REPORTED:
        if not is_current(fix, script := script_of(fix)):
            output = reproduce("python repro.py", script).splitlines(keepends=True)[-1]
            if not output.startswith("wrong:"):
                raise Mistake(f"The script for {fix.id} does not show its fault. It ends with: {output}")
            report_path(fix).parent.mkdir(exist_ok=True)
            report_path(fix).write_text(report(fix, script, output), encoding="utf-8")
    README.write_text(readme(), encoding="utf-8")
