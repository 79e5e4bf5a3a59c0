"""`make test-gpu`: as much of tests/gpu as fits the time, the most telling tests first. See docs/testing.md."""

import argparse
import contextlib
import datetime
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from gpu import results

ROOT = Path(__file__).parents[2]
_SECONDS_TO_FINISH = 30
"""Kept back from the time, for the tests that are running when no more may start."""


def parse():
    parser = argparse.ArgumentParser(prog="make test-gpu ARGS=...", epilog="Other options go to pytest.")
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--results", type=Path, default=ROOT / "build/gpu-results.json", help="an earlier file goes on")
    parser.add_argument("--workers", type=int, default=min(4, max(1, len(os.sched_getaffinity(0)) // 2)))
    parser.add_argument("--again", action="store_true", help="run again the tests that failed or were skipped")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with ranks launched as for a GPU")
    return parser.parse_known_args()


def begin(arguments):
    """Writes the file's head. Results from other hardware or releases are neither mixed with these, nor lost."""
    import torch

    from gpu import machine

    has_gpus = not arguments.rehearse
    if has_gpus and not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} finds no GPU, so nothing was tested. To rehearse: ARGS=--rehearse")
    head = {"hardware": machine.hardware(has_gpus), "releases": machine.releases(has_gpus)}
    record = results.read(arguments.results) if arguments.results.exists() else head | {"sittings": [], "tests": {}}
    if (record["hardware"]["gpus"], record["releases"]) != (head["hardware"]["gpus"], head["releases"]):
        raise SystemExit(f"{arguments.results} is from other GPUs or releases. Name another file with --results.")
    if arguments.again:
        record["tests"] = {name: each for name, each in record["tests"].items() if each["outcome"] == "passed"}
    began = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
    collectives = machine.choose_collectives("cuda" if has_gpus else "cpu")
    record["sittings"].append({"began": began, "commit": _commit(), "collectives": collectives})
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    results.write(arguments.results, record)
    print(f"Collectives: {collectives}", flush=True)


def _commit():
    with contextlib.suppress(FileNotFoundError):  # A GPU's host may have no git, or only a copy of the files.
        done = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True)
        return done.stdout.strip()


def run(arguments, for_pytest, end):
    """Returns whether pytest itself came to no harm."""
    command = [sys.executable, "-m", "pytest", "tests/gpu", "-q", "-rfE", "--tb=line", "-pxdist", "-pgpu.results"]
    command += ["--continue-on-collection-errors", "-pno:cacheprovider", f"--results={arguments.results.resolve()}"]
    # Handing the tests out one by one keeps their order.
    command += [f"--deadline={end - _SECONDS_TO_FINISH}", f"-n{arguments.workers}", "--dist=load", "--maxschedchunk=1"]
    command += ["--rehearse"] * arguments.rehearse + for_pytest
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # The host's may be any.
    with subprocess.Popen(command, cwd=ROOT, env=variables, start_new_session=True) as pytest:
        try:
            return pytest.wait(end - time.time()) in (0, 1, 5)  # All passed, some failed, or none was left.
        except subprocess.TimeoutExpired:
            return True
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pytest.pid, signal.SIGKILL)  # Ranks end with the workers that started them.


def main():
    arguments, for_pytest = parse()
    end = time.time() + 60 * arguments.minutes
    begin(arguments)
    is_whole = run(arguments, for_pytest, end)
    record = results.read(arguments.results)
    summary = record["summary"]
    print(f"\n{', '.join(f'{count} {outcome}' for outcome, count in summary.items())}; see {arguments.results}")
    print(*(f"Failed: {name}" for name, each in record["tests"].items() if each["outcome"] == "failed"), sep="\n")
    if "not run" in summary:
        print("The same command goes on from here.")
    return int(not is_whole or "failed" in summary or "passed" not in summary)


if __name__ == "__main__":
    raise SystemExit(main())
