"""Each diff in patches/, applied to a copy of the release that it names."""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from safe_modules.fixes import CATALOGUE, TESTED_RELEASES
from scenarios import require_nvme

PATCHES = Path(__file__).parents[2] / "patches"
DIFFS = {f"{path.parent.name}.{path.stem}": path for path in sorted(PATCHES.glob("*/*.patch"))}


def header(diff, name):
    return re.search(rf"^{name}: (.+)$", diff.read_text(), re.MULTILINE)[1]


def is_for_this_stack(diff):
    library, release = header(diff, "Applies-To").split()
    return importlib.metadata.version(library).partition("+")[0] == release


def link_or_copy(source, destination):
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)


def reuse_built_ops():
    """A line of Python. A copy of DeepSpeed has its sources under another path, and would compile them again."""
    from deepspeed.ops.op_builder import OpBuilder

    require_nvme("cpu")
    files = [op.__file__ for op in OpBuilder._loaded_ops.values()]
    folders = list(map(os.path.dirname, files))
    return (
        f"import ctypes, sys, deepspeed.ops.op_builder as ops; sys.path += {folders}; "
        f"[ctypes.CDLL(file, ctypes.RTLD_GLOBAL) for file in {files}]; "
        f"ops.OpBuilder._loaded_ops.update({{name: __import__(name) for name in {list(OpBuilder._loaded_ops)}}})"
    )


@pytest.mark.parametrize("fix", CATALOGUE, ids=lambda fix: fix.id)
def test_a_fix_has_a_diff_or_says_why_not(fix):
    assert (fix.id in DIFFS) != bool(fix.no_diff_because)


@pytest.mark.parametrize("fix_id", DIFFS)
def test_headers(fix_id):
    library, release = header(DIFFS[fix_id], "Applies-To").split()
    assert release in TESTED_RELEASES[library]
    assert header(DIFFS[fix_id], "Forwarded")
    links = next(fix.links for fix in CATALOGUE if fix.id == fix_id)
    assert header(DIFFS[fix_id], "Bug") in (links or ["none known"])


@pytest.mark.parametrize("fix_id", [fix_id for fix_id, diff in DIFFS.items() if is_for_this_stack(diff)])
def test_the_diff_passes_alone_and_with_the_runtime_fix(fix_id, tmp_path, python):
    diff = DIFFS[fix_id]
    library = header(diff, "Applies-To").split()[0]
    changed = re.findall(r"^--- a/(\S+)", diff.read_text(), re.MULTILINE)
    root = tmp_path / "src" if changed[0].startswith("src/") else tmp_path
    shutil.copytree(Path(importlib.util.find_spec(library).origin).parent, root / library, copy_function=link_or_copy)
    for path in (tmp_path / name for name in changed):  # Not through a link to the installed file.
        source = path.read_bytes()
        path.unlink()
        path.write_bytes(source)
    subprocess.run(["git", "init", "--quiet"], cwd=tmp_path, check=True)
    subprocess.run(["git", "apply", diff], cwd=tmp_path, check=True)

    program = f"""
        {reuse_built_ops() if ".nvme-" in fix_id else ""}
        from safe_modules.repro._process import load_repro, run_forked
        load_repro({fix_id!r})
        import {library}
        assert {library}.__file__.startswith({str(root)!r})
        reports = [run_forked({fix_id!r}, patched) for patched in (False, True)]
        assert [report.verdict for report in reports] == ["right", "right"], reports
    """
    python(program, PYTHONPATH=str(root))
    shutil.rmtree(root / library)
