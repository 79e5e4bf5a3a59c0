import os
import re
import runpy
from pathlib import Path

import pytest
import torch._dynamo  # noqa: F401
from accelerate import Accelerator  # noqa: F401  Imported once, rather than by every rank.

from check.forked import check
from safe_modules.cli.check_command import as_text
from safe_modules.cli.gate import Gate
from safe_modules.fixes import CATALOGUE
from safe_modules.fixes.zero.repro.jobs import start_deepspeed
from safe_modules.testing import run_ranks

ROOT = Path(__file__).parents[3]
EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "drop-ins.md").read_text(), re.DOTALL)


def test_the_catalogue_is_current():
    page = runpy.run_path(str(ROOT / "tools" / "catalogue.py"))["page"]()
    assert page == (ROOT / "docs" / "fixes.md").read_text(encoding="utf-8"), "run make docs"


@pytest.mark.parametrize("page", [ROOT / "README.md", ROOT / "patches" / "README.md", *sorted(ROOT.glob("docs/*.md"))])
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert target.exists()
        assert anchor in ["", *(re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings)], target


def test_the_readme_counts_the_fixes():
    assert f"[{len(CATALOGUE)} fixes]" in (ROOT / "README.md").read_text()


def test_the_readme_is_short():
    assert len((ROOT / "README.md").read_text().split()) <= 900


def test_the_index_of_symptoms_has_every_fix():
    page = (ROOT / "docs" / "symptoms.md").read_text()
    assert not [fix.id for fix in CATALOGUE if f"[`{fix.id}`]" not in page]


def test_the_manual_shows_the_examples_real_report(monkeypatch):
    def without_rounding(text):
        return re.sub(r"within \S+", "", text.strip())

    monkeypatch.setenv("COLUMNS", "100")
    shown = re.search(r"faulty_job.py\n(.*?)```", (ROOT / "docs" / "check.md").read_text(), re.DOTALL)[1]
    assert without_rounding(as_text(check(ROOT / "examples" / "faulty_job.py", steps=20), Gate())) == without_rounding(
        shown
    )


def _run(example, folder):
    os.chdir(folder)
    if "deepspeed" in example:
        start_deepspeed()
    exec(example, {"__name__": "example"})


@pytest.mark.parametrize(
    "example", EXAMPLES, ids=lambda example: re.search(r"safe_modules\S* import (\w+)", example)[1]
)
def test_the_drop_ins_examples_run_on_two_ranks(example, tmp_path):
    assert "assert " in example
    if "run_ranks" in example:
        exec(example, {})
    else:
        run_ranks(_run, 2, example, tmp_path)
