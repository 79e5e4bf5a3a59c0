"""Each project's own formatter, at the release that the project pins."""

import importlib.metadata
import os
import re
import subprocess
import sys

from staging.release import WITH_A_TEST_TREE, downloaded, pip

# Neither torch nor DeepSpeed publishes these with a release. They are from their repositories.
_TORCH_RUFF = "ruff==0.14.4"
_DEEPSPEED_YAPF = "yapf==0.40.0"
_DEEPSPEED_STYLE = "{column_limit: 119, coalesce_brackets: true, split_before_first_argument: false}"


def _run(copy, pin, *arguments):
    def fetch(scratch):
        pip("install", "--target", scratch / "tool", pin)
        return scratch / "tool"

    tool = downloaded(pin.replace("==", "-"), fetch)
    start = [tool / "bin" / "ruff"] if pin.startswith("ruff") else [sys.executable, "-m", "yapf"]
    variables = {**os.environ, "PYTHONPATH": str(tool), "RUFF_NO_CACHE": "true"}
    done = subprocess.run([*start, *arguments], cwd=copy.folder, env=variables, capture_output=True, encoding="utf-8")
    return done.stdout + done.stderr if done.returncode else ""


def complaints(copy, diff):
    """About the diff's files, in a copy to which it is applied."""
    files = [file for file in diff.files if file.endswith(".py")]
    if copy.library in WITH_A_TEST_TREE:
        pin = re.search(r"\bruff==[\d.]+", " ".join(importlib.metadata.requires(copy.library)))[0]
        return _run(copy, pin, "format", "--diff", *files) + _run(copy, pin, "check", *files)
    if copy.library == "torch":
        return _run(copy, _TORCH_RUFF, "format", "--isolated", "--diff", *files)
    return _run(copy, _DEEPSPEED_YAPF, "--diff", f"--style={_DEEPSPEED_STYLE}", *files)
