"""Runs a function on several ranks, and ends them all whatever happens."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import random
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

Result = TypeVar("Result")

# Once a rank has failed its peers are probably stuck in a collective. Those about to fail too get this long.
_GRACE_SECONDS = 5.0


class RankFailure(Exception):
    """Some ranks raised, died or hung. `errors` maps each of them to `"ExceptionType: message"` or its fate."""

    def __init__(self, errors: dict[int, str], first_traceback: str = "") -> None:
        super().__init__(errors, first_traceback)
        self.errors = errors

    def __str__(self) -> str:
        lines = [f"rank {rank}: {error}" for rank, error in self.errors.items()]
        return "\n".join([*lines, self.args[1]]).rstrip()


def run_ranks(
    function: Callable[..., Result],
    world_size: int,
    *args: Any,
    backend: str | None = "gloo",
    timeout: float = 120.0,
    start_method: str | None = None,
) -> list[Result]:
    """Call `function(*args)` in `world_size` new processes and return their results in rank order.

    Each process has torchrun's environment variables, one thread, and a default process group on loopback.
    None outlives this call, nor the caller's process if that is killed.

    Args:
        function: Its result must be picklable. Tensors are sent by value.
        backend: `"gloo"`, `"nccl"` (one GPU per rank), or `None` to leave the process group to `function`.
        timeout: Seconds after which the ranks that have not returned count as hung.
        start_method: By default `"fork"`, which spares each rank the imports that the caller has made, and
            `"spawn"` for NCCL. If the caller has used CUDA, use that or `"forkserver"`.

    Raises:
        RankFailure: A rank raised, died or hung.
    """
    if world_size < 1:
        raise ValueError(f"world_size must be at least 1, not {world_size}")
    context: Any = multiprocessing.get_context(start_method or ("spawn" if backend == "nccl" else "fork"))
    port = _free_port()
    processes, pipes = [], []
    with tempfile.TemporaryDirectory(prefix="safe-modules-ranks-") as folder:
        try:
            for rank in range(world_size):
                receiver, sender = context.Pipe(duplex=False)
                launch = (function, args, rank, world_size, backend, port, folder, sender, dict(os.environ))
                process = context.Process(target=_rank_main, args=launch)
                process.start()
                sender.close()
                processes.append(process)
                pipes.append(receiver)
            return _collect(processes, pipes, timeout)
        finally:
            for process in processes:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)  # With its data loader workers.
                process.kill()
            for process, pipe in zip(processes, pipes, strict=True):
                process.join()
                pipe.close()


def _collect(processes: list[Any], pipes: list[Connection], timeout: float) -> list[Any]:
    waiting = dict(enumerate(pipes))
    results: dict[int, Any] = {}
    errors: dict[int, str] = {}
    first_traceback = ""
    deadline = time.monotonic() + timeout
    while waiting and time.monotonic() < deadline:
        wait(list(waiting.values()), timeout=0.2)
        for rank, pipe in list(waiting.items()):
            # A dead rank's pipe stays open for as long as a child of that rank lives.
            if processes[rank].is_alive() and not pipe.poll():
                continue
            del waiting[rank]
            report = None
            with contextlib.suppress(EOFError, OSError):
                report = pipe.recv_bytes() if pipe.poll() else None
            if report is None:
                processes[rank].join(1)
                errors[rank] = f"died with exit code {processes[rank].exitcode}"
                continue
            value, stack = pickle.loads(report)
            (errors if stack else results)[rank] = value
            first_traceback = first_traceback or stack
        if errors:
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    fate = "was still running after another rank failed" if errors else f"hung for {timeout:g} s"
    errors.update(dict.fromkeys(waiting, fate))
    if errors:
        raise RankFailure(errors, first_traceback)
    return [results[rank] for rank in range(len(pipes))]


def _rank_main(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    rank: int,
    world_size: int,
    backend: str | None,
    port: int,
    folder: str,
    sender: Connection,
    environment: dict[str, str],
) -> None:
    os.setsid()
    os.environ.clear()  # A fork server hands down the variables that it was started with.
    os.environ.update(environment)
    watchdog = threading.Thread(target=_die_with, args=(multiprocessing.parent_process(),), daemon=True)
    watchdog.start()
    try:
        _join_world(rank, world_size, backend, port, folder)
        report = pickle.dumps((function(*args), ""))
    except BaseException as error:
        report = pickle.dumps((f"{type(error).__name__}: {error}", traceback.format_exc()))
    sys.stdout.flush()
    sys.stderr.flush()
    sender.send_bytes(report)
    watchdog.join()  # A rank that left now could break its peers' last collective.


def _die_with(launcher: Any) -> None:
    launcher.join()
    os.killpg(0, signal.SIGKILL)


def _join_world(rank: int, world_size: int, backend: str | None, port: int, folder: str) -> None:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(world_size),
        LOCAL_WORLD_SIZE=str(world_size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        GLOO_SOCKET_IFNAME=loopback,
        NCCL_SOCKET_IFNAME=loopback,
        OMP_NUM_THREADS="1",
    )
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)  # Also, OpenMP's pool does not survive a fork.
    if backend == "nccl":
        torch.cuda.set_device(rank)
    if backend is not None:
        # A TCP store would listen on every interface.
        dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=world_size)


def _free_port() -> int:
    """A port below the ephemeral range, where no outgoing connection can take it before the ranks do."""
    for port in random.SystemRandom().sample(range(20000, 30000), 100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("found no free port on 127.0.0.1 between 20000 and 30000")
