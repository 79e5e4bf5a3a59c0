"""Runs the libraries' own tests, without and under `safe-modules run`.

`python tools/upstream_tests.py SUITE...` exits with 1 if a test's result differs.
`fsdp2` and `checkpoint` need the oldest stack, whose torch has its tests in conda-forge's package. Later ones do not.
transformers' packages hold no tests of Trainer, so the suite `trainer` takes them from the checkout in `TRANSFORMERS`.
"""

import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

from safe_modules.testing._ranks import _free_port
from staging.release import source_distribution

# Its other files test the command line, trackers and big-model loading, which no fix touches, or need the hub or a GPU.
ACCELERATE_FILES = ("accelerator", "data_loader", "state_checkpointing", "optimizer", "scheduler", "kwargs_handlers")
# The others need several GPUs, optional packages or the hub, or test collators and arguments, which no fix touches.
TRAINER_FILES = ("", "_accelerator", "_callback", "_checkpointing", "_data", "_evaluation")
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu", "HF_HUB_OFFLINE": "1"}
# torch's tests name their device. One that needs more than two ranks is still skipped.
ON_THE_CPU = {
    r" *@(skip_if_lt_x_gpu\([12]\)|unittest.skipIf\(not TEST_CUDA.*|requires_nccl\(\))\n": "",
    r"torch\.cuda\.device_count\(\)": "2",
    r"torch\.cuda\.current_device\(\)": '"cpu"',
    r"\.cuda\(\)": ".cpu()",
    r"device_ids=\[self\.rank\]": "device_ids=None",
    r'"cuda"': '"cpu"',
}


def run(launcher, arguments, seconds, **variables):
    with tempfile.TemporaryDirectory() as folder:
        process = subprocess.Popen(
            [*launcher, sys.executable, *map(str, arguments)],
            cwd=folder,
            env={**os.environ, **ENVIRONMENT, "TEMP_DIR": folder, **variables},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            return "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)
            return "timed out"


def run_pytest(launcher, arguments, **variables):
    with tempfile.NamedTemporaryFile(suffix=".xml") as report:
        run(launcher, ["-m", "pytest", "-c", os.devnull, f"--junitxml={report.name}", *arguments], 3600, **variables)
        cases = ElementTree.parse(report.name).iter("testcase")
    marks = {"failure": "failed", "error": "failed", "skipped": "skipped"}
    return {
        f"{case.get('classname')}.{case.get('name')}": next((marks[n.tag] for n in case if n.tag in marks), "passed")
        for case in cases
    }


def scripts(launcher):
    folder = Path(importlib.util.find_spec("accelerate").origin).parent / "test_utils" / "scripts"
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    return {
        path.name: run(launcher, [*torchrun, f"--master-port={_free_port()}", path], 120, ACCELERATE_USE_CPU="true")
        for path in sorted(folder.glob("test_*.py"))
    }


def accelerate(launcher):
    tests = source_distribution("accelerate") / "tests"
    return run_pytest(launcher, [path for name in ACCELERATE_FILES for path in tests.glob(f"test_{name}.py")])


def trainer(launcher):
    if not os.environ.get("TRANSFORMERS"):
        sys.exit("set TRANSFORMERS to a checkout of transformers, at the tag of the installed release")
    checkout = Path(os.environ["TRANSFORMERS"]).expanduser().absolute()
    files = [checkout / "tests" / "trainer" / f"test_trainer{name}.py" for name in TRAINER_FILES]
    return run_pytest(launcher, ["--noconftest", f"--rootdir={checkout}", *files])


def torch(launcher):
    arguments = [
        Path(__file__).with_name("torch_ddp_tests.py").absolute(),
        "-k",
        "_ddp or DataParallel or static_graph",
    ]
    return run_pytest(launcher, arguments, BACKEND="gloo", WORLD_SIZE="2")


def fsdp2(launcher):
    # The others measure a GPU's memory and streams, or need its compiler.
    names = "autograd clip_grad_norm_ comm extensions frozen init mixed_precision state state_dict training"
    return run_torch_files(launcher, [f"_composable/fsdp/test_fully_shard_{name}.py" for name in names.split()])


def checkpoint(launcher):
    return run_torch_files(launcher, ["checkpoint/test_*.py", "checkpoint/e2e/test_*.py"])


def run_torch_files(launcher, patterns):
    records = Path(sys.prefix, "conda-meta").glob("pytorch-[0-9]*.json")
    packages = (Path(json.loads(record.read_text())["extracted_package_dir"]) for record in records)
    files = [file for each in packages for name in patterns for file in each.glob(f"info/test/test/distributed/{name}")]
    if not files:
        sys.exit("this stack's torch came without its tests: use STACK=oldest")
    # That release's gloo gets FSDP2's average wrong. With this one fix it computes what NCCL would.
    launcher = launcher or [sys.executable, "-m", "safe_modules", "run", "--only", "torch.gloo-reduce-scatter-op", "--"]
    with tempfile.TemporaryDirectory() as folder:
        for file in files:
            text = file.read_text()
            for pattern, replacement in ON_THE_CPU.items():
                text = re.sub(pattern, replacement, text)
            Path(folder, file.name).write_text(text)
        arguments = ["-p", "torch_on_cpu", "--continue-on-collection-errors", f"--rootdir={folder}", folder]
        return run_pytest(launcher, arguments, PYTHONPATH=str(Path(__file__).absolute().parent))


def main(names):
    suites = {suite.__name__: suite for suite in (scripts, accelerate, trainer, torch, fsdp2, checkpoint)}
    launchers, differences = ([], [sys.executable, "-m", "safe_modules", "run", "--"]), 0
    with ThreadPoolExecutor(2) as pool:
        for name in names:
            stock, patched = pool.map(suites[name], launchers)
            print(
                f"{name}: unpatched {dict(Counter(stock.values()))}, patched {dict(Counter(patched.values()))}",
                flush=True,
            )
            if "passed" not in stock.values():
                sys.exit(f"none of the tests in {name} ran")
            for test in sorted(stock.keys() | patched.keys()):
                if stock.get(test) != patched.get(test) or stock[test] not in ("passed", "skipped"):
                    differences += stock.get(test) != patched.get(test)
                    print(f"  {test}: unpatched {stock.get(test)}, patched {patched.get(test)}", flush=True)
    return int(bool(differences))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
