"""The bug reports in patches/."""

import contextlib
import io
import os
import re
import sys
from types import ModuleType

import pytest

from safe_modules.repro import load_repro
from safe_modules.testing import run_ranks
from staging import pages
from sweep import runs

pytestmark = pytest.mark.slow

IS_THEIR_STACK = runs.on_the_installed_releases() == runs.named("current")


def _run(script, folder):
    os.chdir(folder)
    main = sys.modules["__main__"] = ModuleType("__main__")  # Where its ranks' results look for their classes.
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(script, vars(main))
    return output.getvalue().splitlines()[-1]


@pytest.mark.parametrize("fix", pages.REPORTED if IS_THEIR_STACK else [], ids=lambda fix: fix.id)
def test_its_script_stands_alone_and_shows_the_fault(fix, tmp_path):
    (script,) = re.findall(r"```python\n(.*?)```", pages.report_path(fix).read_text(encoding="utf-8"), re.DOTALL)
    assert "safe_modules" not in script
    assert pages.is_current(fix, pages.script_of(fix)), "run make docs"
    load_repro(fix.id)  # For its imports, which the fork then has.
    assert run_ranks(_run, 1, script, tmp_path, backend=None)[0].startswith("wrong: ")
