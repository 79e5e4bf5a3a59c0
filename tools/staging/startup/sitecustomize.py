"""Runs first in each process of a diff's tests. Those are mostly imports, which the collector slows by a third."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)  # Or the interpreter collects the whole heap on its way out.
