"""`pytest --diffs` holds the diffs in patches/ to the runtime fixes' own scenarios.

`patched` then runs on copies of the libraries to which all diffs are applied, with the fixes that they replace turned
off. `stock` is still the installed release, so a guard compares the diffs with it bit for bit.
"""

import contextlib
import gc
import importlib
import multiprocessing
import os
import sys
from unittest import mock

import cloudpickle

from safe_modules.repro import warm_up
from scenarios.launcher import Launcher
from staging.checks import scratch_copy
from staging.diff import all_diffs

REPLACED = [diff.id for diff in all_diffs()]


class DiffLauncher(Launcher):
    """A new interpreter, since this one has imported the installed libraries."""

    start_method = "spawn"

    def __init__(self, copies):
        self._roots = {copy.library: str(copy.import_root) for copy in copies}
        self._scenarios = [name for name in sys.modules if name.startswith("scenarios.")]
        with mock.patch.object(sys, "path", [*self._roots.values(), *sys.path]):
            super().__init__()

    def call(self, function, *args):
        variables = {"SAFE_MODULES_DISABLE": ",".join(REPLACED), "PYTHONPATH": os.pathsep.join(self._roots.values())}
        return self._ask(cloudpickle.dumps((function, args, {**os.environ, **variables}, os.getcwd())))

    def _serve(self, pipe):
        multiprocessing.set_start_method("fork", force=True)  # For loaders' workers, as in the test process.
        for library, root in self._roots.items():
            assert importlib.import_module(library).__file__.startswith(root)
        for name in self._scenarios:
            importlib.import_module(name)
        warm_up()
        os.register_at_fork(after_in_child=gc.freeze)
        super()._serve(pipe)


@contextlib.contextmanager
def launcher():
    diffs = all_diffs()
    with contextlib.ExitStack() as stack:
        copies = {name: stack.enter_context(scratch_copy(name)) for name in {diff.library for diff in diffs}}
        for diff in diffs:
            copies[diff.library].apply_change(diff)
        yield stack.enter_context(contextlib.closing(DiffLauncher(copies.values())))
