"""`safe-modules explain` on a stream of 10 MB and of 1 GB, with a symptom at its end."""

import os
import subprocess
import sys
import time

from _table import report

LINES = b"[rank1]: \x1b[32mINFO\x1b[0m step 1200: {'loss': 1.2345, 'grad_norm': 0.5, 'learning_rate': 1e-05}\n" * 10_000


# Each would make a pattern that can backtrack try again at every repetition.
HOSTILE = (b"x[rank1]: ", b"exceeds dimension size (1) start () + length (", b"safe_modules: [", b"\x1b[1;")


def measure(size, lines=LINES):
    start, command = time.perf_counter(), [sys.executable, "-m", "safe_modules", "explain"]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    with process.stdin as log:
        for _ in range(size // len(lines)):
            log.write(lines)
        log.write(b"\nRuntimeError: Expected to have finished reduction in the prior iteration")
    _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) == 1
    return usage.ru_maxrss, time.perf_counter() - start


if __name__ == "__main__":
    (small, _), (large, seconds) = measure(10**7), measure(10**9)
    report("Peak memory for a 1 GB log, over a 10 MB one", f"{large / small:.2f} ({seconds:.0f} s)", "about 1")
    slowest = [max(measure(size, piece * 10_000)[1] for piece in HOSTILE) for size in (10**7, 10**8)]
    report("Time for the worst 100 MB without a line break, over 10 MB", f"{slowest[1] / slowest[0]:.1f}", "at most 10")
    report("The same 100 MB, over an ordinary log's", f"{slowest[1] / measure(10**8)[1]:.1f}", "")
