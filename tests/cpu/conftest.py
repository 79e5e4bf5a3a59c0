import os
import subprocess
import sys
import textwrap

import pytest

os.environ.setdefault("DS_ACCELERATOR", "cpu")


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture
def python(tmp_path):
    """Runs a program in a fresh interpreter, and fails the test if it fails."""

    def run(program, **environment):
        command = [sys.executable, "-c", textwrap.dedent(program)]
        done = subprocess.run(command, env={**os.environ, **environment}, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    return run
