"""`make gpu-wheels`: gathers the wheels that a host with no network lacks for `make test-gpu`."""

import argparse
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "build/wheels"
MEGABYTES = 40
# Not bitsandbytes, whose wheel alone is too large, nor torchao, which must match the host's torch. Their tests skip.
WANTED = """
    torch cloudpickle rich xxhash pytest pytest-xdist hypothesis psutil
    accelerate transformers peft deepspeed datasets trl torchdata lightning
"""
_PLATFORMS = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(35, 4, -1)] + [
    "--platform=manylinux2014_x86_64"
]


def _name(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def missing(host_lines, python):
    """The newest releases that go with what the host has. A line of the host's may leave out the release."""
    pins = [line.partition("+")[0] for line in host_lines if "==" in line]
    (FOLDER / "host.txt").write_text("\n".join(pins))
    command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--quiet", "--no-header", "--no-annotate"]
    command += [f"--python-version={python}", "--python-platform=x86_64-manylinux_2_35", "-c", FOLDER / "host.txt"]
    resolved = subprocess.run(command, input="\n".join(WANTED.split()), stdout=subprocess.PIPE, text=True, check=True)
    present = set(map(_name, host_lines))
    return [pin for pin in resolved.stdout.split() if _name(pin) not in present]


def fetch(pins, python):
    pip, from_source = [sys.executable, "-m", "pip", "--quiet"], [pin for pin in pins if _name(pin) == "deepspeed"]
    if built := [pin for pin in pins if pin not in from_source]:
        target = [f"--python-version={python}", *_PLATFORMS, "--only-binary=:all:"]
        subprocess.run([*pip, "download", "--no-deps", *target, "-d", FOLDER, *built], check=True)
    if from_source:  # It publishes no wheel for Linux. Built like this, it is all Python.
        subprocess.run([*pip, "wheel", "--no-deps", "-w", FOLDER, *from_source], check=True)


def main():
    parser = argparse.ArgumentParser(prog="make gpu-wheels ARGS=...")
    parser.add_argument(
        "--host", type=Path, default=ROOT / "constraints/gpu-host.txt", help="its pip list --format=freeze"
    )
    parser.add_argument("--python", default="3.12", help="the host's")
    arguments = parser.parse_args()
    lines = re.findall(r"^\w\S*", arguments.host.read_text(encoding="utf-8-sig"), re.MULTILINE)
    if "torch" not in map(_name, lines):
        raise SystemExit(f"{arguments.host} does not list torch. It should be the host's pip list --format=freeze.")
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    fetch(missing(lines, arguments.python), arguments.python)
    sizes = {wheel.name: wheel.stat().st_size / 1e6 for wheel in FOLDER.glob("*.whl")}
    print(f"{len(sizes)} wheels, {sum(sizes.values()):.1f} MB, in {FOLDER}")
    if sum(sizes.values()) > MEGABYTES:
        largest = ", ".join(sorted(sizes, key=sizes.__getitem__, reverse=True)[:3])
        raise SystemExit(f"That is over {MEGABYTES} MB. The largest are {largest}. Tests skip if you delete theirs.")


if __name__ == "__main__":
    main()
