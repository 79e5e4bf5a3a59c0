import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import safe_modules

ROOT = Path(__file__).parents[3]


def test_version_is_the_changelogs_newest_and_the_manuals_pin():
    assert re.search(r"^## (\d\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == safe_modules.__version__
    assert f"safe-modules=={safe_modules.__version__}" in (ROOT / "docs" / "usage.md").read_text()


def test_wheel_works_alone_outside_the_checkout(tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    shutil.copytree(ROOT / "src", tmp_path / "project" / "src", ignore=shutil.ignore_patterns("*.egg-info"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "project")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "./project")
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {"safe_modules/py.typed", "safe_modules_run.pth"} <= set(archive.namelist())
        metadata = archive.read(f"safe_modules-{safe_modules.__version__}.dist-info/METADATA").decode()
    required = re.findall(r"^Requires-Dist: (\w+)[^;\n]*$", metadata, re.MULTILINE)
    assert required == ["torch", "cloudpickle", "rich", "xxhash"]

    run(sys.executable, "-m", "venv", "--without-pip", "empty")
    run(sys.executable, "-m", "pip", "--python", "empty/bin/python", "install", "--no-deps", wheel)
    program = "import safe_modules; print({entry.state for entry in safe_modules.status()})"
    for launcher in ([], ["env", "PYTHONPATH=elsewhere"]):
        assert (
            run("empty/bin/safe-modules", "run", "--", *launcher, "empty/bin/python", "-c", program) == "{'pending'}\n"
        )
