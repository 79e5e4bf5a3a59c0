"""What every Python process under `safe-modules run` or `check` does at start-up.

It gets here in two ways. This folder is on PYTHONPATH, which reaches interpreters that lack the package. Where the
package is installed, `safe_modules_run.pth` imports this file too, in case a launch script has overwritten PYTHONPATH.
"""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_OLDEST_PYTHON = (3, 10)


def _execute(spec: importlib.machinery.ModuleSpec) -> None:
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)  # type: ignore[union-attr]


def _patch() -> None:
    if sys.version_info < _OLDEST_PYTHON:  # Such as a cluster's own tools, which must still run.
        print("safe-modules run: not patching", sys.executable, "as it is older than Python 3.10", file=sys.stderr)
        return
    for name, value in list(os.environ.items()):
        if name.startswith("PYTHON_SAFE_MODULES_"):
            os.environ.setdefault(name.removeprefix("PYTHON_"), value)
    try:
        if importlib.util.find_spec("safe_modules") is None:  # This interpreter belongs to another environment.
            site_packages = os.path.normpath(os.path.join(_HERE, "..", ".."))
            _execute(importlib.machinery.PathFinder.find_spec("safe_modules", [site_packages]))  # type: ignore[arg-type]
        if os.environ.get("PYTHON_SAFE_MODULES") != "observe":
            importlib.import_module("safe_modules").patch_all()
        if "_SAFE_MODULES_CHECK" in os.environ:
            importlib.import_module("safe_modules._check.observer").start()
    except Exception as error:
        # Python would print a note and carry on, and the job would run unpatched.
        print("safe-modules run:", error, file=sys.stderr, flush=True)
        os._exit(2)


def _run_shadowed_sitecustomize() -> None:
    """Only those later on the path: an earlier one may be what chained to us."""
    path = [os.path.abspath(folder) for folder in sys.path]
    later = path[path.index(_HERE) :] if _HERE in path else []
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", [folder for folder in later if folder != _HERE])
    if spec is not None and spec.loader is not None:
        _execute(spec)


try:
    if __name__ == "sitecustomize":
        _run_shadowed_sitecustomize()
finally:
    _patch()
