"""Runs a diff's tests, or a reproduction, against a copy of the library and with none of our fixes on."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from xml.etree import ElementTree

from safe_modules.testing._ranks import _free_port
from staging.diff import Mistake
from staging.release import OPS

_SECONDS = 240
_STARTUP = Path(__file__).with_name("startup")


def environment(*copies):
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([*(str(copy.import_root) for copy in copies), str(_STARTUP)]),
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),  # For ninja.
        "TORCH_EXTENSIONS_DIR": str(OPS),
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }


def _python(arguments, folder, copies):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "errors": "replace"}
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, cwd=folder, env=environment(*copies), start_new_session=True, **pipes) as process:
        try:
            output = process.communicate(timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            raise Mistake(f"{shlex.join(arguments)} did not end in {_SECONDS} s.") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)  # With its ranks.
    return subprocess.CompletedProcess(command, process.returncode, *output)


def run_tests(copy, diff):
    """The set of outcomes of the tests that the diff adds ("passed", "failure", "error", "skipped"), and their log."""
    if not diff.tests:
        raise Mistake("The diff adds no test.")
    with tempfile.NamedTemporaryFile(suffix=".xml") as report:
        # The projects' own settings ask for plugins, such as coverage, that have no bearing on a result.
        settings = ["-c", os.devnull, "--rootdir=.", "-p", "no:cacheprovider", f"--junitxml={report.name}"]
        chosen = [*diff.test_files, "-k", " or ".join(diff.tests)]
        done = _python(["-m", "pytest", "--tb=short", *settings, *chosen], copy.folder, [copy])
        cases = ElementTree.parse(report.name).iter("testcase") if os.path.getsize(report.name) else ()
    marks = ("failure", "error", "skipped")
    outcomes = {next((node.tag for node in case if node.tag in marks), "passed") for case in cases}
    return outcomes, done.stdout + done.stderr


def shows_the_fault(outcomes):
    """A test that cannot be imported, or is skipped, shows nothing."""
    return "failure" in outcomes and outcomes <= {"failure", "passed"}


def reproduce(command, program, *copies):
    """What a reader is shown: the lines that it prints, and the error that ends it."""
    launcher, *arguments = shlex.split(command)
    if launcher == "torchrun":
        arguments[:0] = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={_free_port()}"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "repro.py").write_text(program, encoding="utf-8")
        done = _python(arguments, folder, copies)
    lines = [line.rstrip() for line in done.stdout.splitlines() if line.strip() and not _is_logged(line)]
    # Not torchrun's own error: now and then, gloo aborts a rank that has finished and is shutting down.
    error = re.search(r"^(?:\[rank\d+\]: )?(?!.*ChildFailed)([\w.]+(Error|Exception)(:.*)?)$", done.stderr, re.M)
    if done.returncode and error:
        lines.append(textwrap.shorten(error[1], 116, placeholder=" ..."))
    return "".join(f"{line}\n" for line in lines or ["(no output)"])


def _is_logged(line):
    return re.match(r"\[(\d{4}-\d\d-\d\d |Gloo\])", line)
