"""Who names each of the tests' planted faults: the watchers, DETAIL, and the Flight Recorder's analyser.

Each gets a job of its own, in which every group times out after a few seconds. The analyser is given every rank's dump
from shortly before that. Run it with STACK=newest: over gloo on torch 2.13, DETAIL crashes every DDP job, and the
analyser cannot read the dumps.

A peer is credited with what it prints: the rank at fault, or the collectives that differ.
"""

import contextlib
import datetime
import io
import logging
import os
import re
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from _table import PAGE, report
from torch.distributed.flight_recorder import fr_trace

import safe_modules
from safe_modules.testing import RankFailure, run_ranks

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from scenarios.watch.faults import FAULTS

TIMEOUT = 8
HEAD = "| Planted fault | safe_modules | `DETAIL` | Flight Recorder's analyser |\n|---|---|---|---|\n"
SIGNS = {
    "the collectives": r"Detected mismatch between collectives|has errors|_MISMATCH",
    "the rank": r"failed to pass monitoredBarrier|Not all ranks joining",
}


def job(fault, tool, folder):
    c10d, rank = dist.distributed_c10d, os.environ["RANK"]
    c10d._get_default_timeout = lambda backend: datetime.timedelta(seconds=TIMEOUT)
    if tool == "ours":
        logging.getLogger("safe_modules").addHandler(logging.FileHandler(folder / "said"))
        safe_modules.patch_all()
    elif tool == "DETAIL":
        dist.set_debug_level(dist.DebugLevel.DETAIL)

    def dump():
        (folder / f"rank_{rank}").write_bytes(torch._C._distributed_c10d._dump_fr_trace())

    dist.init_process_group("gloo")
    if tool == "analyser":
        threading.Timer(TIMEOUT - 3, dump).start()
    fault.program("cpu")
    time.sleep(TIMEOUT + 1 if fault.watcher.count("stalled") or tool == "analyser" else 2)


def analyse(folder):
    logging.getLogger("Flight Recorder").addHandler(logging.StreamHandler(said := io.StringIO()))
    with contextlib.redirect_stdout(said):
        fr_trace.main([str(folder), "--prefix", "rank_"])
    return said.getvalue()


def verdict(fault, tool):
    with tempfile.TemporaryDirectory() as name:
        folder, said = Path(name), ""
        try:
            run_ranks(job, fault.size, fault, tool, folder, backend=None, timeout=TIMEOUT + 6)
        except RankFailure as failure:
            said = str(failure)
        if tool == "ours":
            return "**the cause**" if fault.is_named_in((folder / "said").read_text()) else "nothing"
        if tool == "analyser":
            try:
                said = run_ranks(analyse, 1, folder, backend=None)[0]
            except RankFailure:
                return "it fails"
    found = next((what for what, sign in SIGNS.items() if re.search(sign, said)), None)
    return found or ("the job crashes" if tool == "DETAIL" and "died with exit code" in said else "nothing")


if __name__ == "__main__":
    faults = {fault.name.partition(", under")[0]: fault for fault in reversed(FAULTS)}.values()
    rows = [[fault.name, *(verdict(fault, tool) for tool in ("ours", "DETAIL", "analyser"))] for fault in faults][::-1]
    table = HEAD + "".join(f"| {row[0][0].upper()}{' | '.join(row)[1:]} |\n" for row in rows)
    PAGE.write_text(re.sub(re.escape(HEAD) + r"(\|.*\n)*", lambda _: table, PAGE.read_text()))
    counts = (
        sum(row[column].strip("*").startswith("the ") and "crashes" not in row[column] for row in rows)
        for column in (1, 2, 3)
    )
    what = f"Of {len(rows)} planted faults, those named by us, `DETAIL` and the analyser, on torch {torch.__version__}"
    report(what, ", ".join(map(str, counts)))
