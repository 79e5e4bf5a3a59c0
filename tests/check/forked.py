"""A check whose ranks are forks of this process, which spares each run the imports. All else is the real thing."""

import atexit
import multiprocessing
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch._dynamo

from safe_modules._check import reaper, replay
from safe_modules._check.job import PACKAGE, Job
from safe_modules._check.procedure import Procedure, Request
from safe_modules.testing._ranks import _free_port


def check(script, *args, ranks=2, is_in_place=False, resume_args=None, show=lambda news: None, **options):
    """In the script's folder."""
    command = [str(ranks), Path(script).name, *args]
    resume_command = None if resume_args is None else [*command, *resume_args]
    request = Request(command, **{"memory": 10**10, "timeout": 120, "resume_command": resume_command} | options)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(Path(script).parent)
        with _ForkedJob(is_in_place=is_in_place) as job:
            return Procedure(job, request, show).carry_out()


class _ForkedJob(Job):
    def _start_reaper(self, launch, run_folder):
        return _Reaper(launch, run_folder)


class _Reaper:
    """As much of `Popen` as a job uses."""

    def __init__(self, launch, run_folder):
        reading, self._writing = os.pipe()
        self._process = multiprocessing.get_context("fork").Process(
            target=self._keep, args=(launch, run_folder, reading)
        )
        self._process.start()
        os.close(reading)

    def _keep(self, launch, run_folder, reading):
        os.close(self._writing)
        os.setsid()
        log = os.open(run_folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        for descriptor, source in enumerate((reading, log, log)):
            os.dup2(source, descriptor)
        sys.stdout, sys.stderr = (open(descriptor, "w", buffering=1, closefd=False) for descriptor in (1, 2))  # noqa: SIM115
        os._exit(reaper.run(launch, _become))

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.poll()

    def communicate(self):
        os.close(self._writing)
        self.wait()


def _become(launch):
    os.environ.clear()
    os.environ.update(launch.environment)
    if launch.command[-2].endswith(".replay"):
        sys.argv[1:] = launch.command[-1:]
        _exit_after(replay.main)
    size, *sys.argv = launch.command
    os.environ.update(WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(_free_port()))
    for rank in range(int(size)):
        if not os.fork():
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
            _exit_after(_run_the_script)
    os._exit(int(any(os.wait()[1] for _ in range(int(size)))))


def _run_the_script():
    sys.path.insert(0, os.getcwd())
    runpy.run_path(str(PACKAGE / "_bootstrap" / "sitecustomize.py"))
    runpy.run_path(sys.argv[0], run_name="__main__")


def _exit_after(function):
    """As the interpreter would, without what the test process has asked to be done at its own exit."""
    atexit._clear()
    multiprocessing.process._parent_process = None
    sys.excepthook = sys.__excepthook__
    code = 0
    try:
        torch.set_num_threads(1)
        function()
    except SystemExit as stop:
        code = int(bool(stop.code))
    except BaseException:
        code = 1
        sys.excepthook(*sys.exc_info())
    atexit._run_exitfuncs()
    os._exit(code)
