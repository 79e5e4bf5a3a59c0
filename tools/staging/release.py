"""A copy of an installed release, laid out like its project's repository."""

import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from filelock import FileLock

from staging.diff import ROOT, Mistake

DOWNLOADS = ROOT / "build" / "downloads"
# These keep their package in src/, and publish tests and formatter settings. torch has no source distribution, and
# DeepSpeed's has neither.
WITH_A_TEST_TREE = ("accelerate", "peft", "transformers")
OPS = Path(os.environ.get("TORCH_EXTENSIONS_DIR", os.path.join(sys.prefix, "torch_extensions")))
_LOAD_OPS = """
import ctypes, pathlib, sys, deepspeed.ops.op_builder
for file in map(pathlib.Path, {files}):
    ctypes.CDLL(file, ctypes.RTLD_GLOBAL)
    sys.path.append(str(file.parent))
    deepspeed.ops.op_builder.OpBuilder._loaded_ops[file.stem] = __import__(file.stem)
deepspeed.ops.__compatible_ops__ = dict()  # It then communicates through plain gloo, which needs no compiler.
"""


def installed_release(library):
    return importlib.metadata.version(library).partition("+")[0]


def pip(*arguments):
    done = subprocess.run([sys.executable, "-m", "pip", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise Mistake(f"pip {arguments[0]} failed:\n{done.stderr}")


def downloaded(name, fetch):
    """The folder that `fetch(scratch)` returns. It is fetched once, although tests ask from several processes."""
    DOWNLOADS.mkdir(parents=True, exist_ok=True)
    with FileLock(DOWNLOADS / f"{name}.lock"):
        if not (DOWNLOADS / name).exists():
            with tempfile.TemporaryDirectory(dir=DOWNLOADS) as scratch:
                fetch(Path(scratch)).rename(DOWNLOADS / name)
    return DOWNLOADS / name


def source_distribution(library):
    release = installed_release(library)

    def fetch(scratch):
        pip("download", "--no-deps", f"--no-binary={library}", "--dest", scratch, f"{library}=={release}")
        with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
            archive.extractall(scratch, filter="data")
        return scratch / f"{library}-{release}"

    return downloaded(f"{library}-{release}", fetch)


class Copy:
    """A folder that holds one library."""

    def __init__(self, library, folder):
        self.library, self.folder = library, Path(folder).absolute()
        self.import_root = self.folder / "src" if library in WITH_A_TEST_TREE else self.folder

    @classmethod
    def make(cls, library, folder, editable=False):
        """Unless it is `editable`, its files are links to the installed ones: replace them, as git does."""
        copy = cls(library, folder)
        put = _copy_all_but_binaries if editable else _link
        if library in WITH_A_TEST_TREE:
            others = shutil.ignore_patterns("src")
            shutil.copytree(source_distribution(library), copy.folder, ignore=others, copy_function=put)
        # The installed package, rather than the one in the archive, comes with its bytecode.
        installed = Path(importlib.util.find_spec(library).origin).parent
        shutil.copytree(installed, copy.import_root / library, copy_function=put)
        if library == "deepspeed":
            _share_built_ops(copy.import_root / library)
        copy.git("init", "--quiet", "--initial-branch=main")
        return copy

    def git(self, *arguments, **options):
        done = subprocess.run(["git", *arguments], cwd=self.folder, capture_output=True, encoding="utf-8", **options)
        if done.returncode:
            raise Mistake(f"git failed in {self.folder}:\n{done.stdout}{done.stderr}".rstrip())
        return done.stdout

    def apply(self, diff, *options):
        self.git("apply", *options, diff.path)

    def apply_tests(self, diff):
        self.apply(diff, *(f"--include={file}" for file in diff.test_files))

    def apply_change(self, diff):
        self.apply(diff, *(f"--exclude={file}" for file in diff.test_files))


def _link(source, destination):
    try:
        os.link(source, destination)
    except OSError:  # Another file system.
        shutil.copy2(source, destination)


def _copy_all_but_binaries(source, destination):
    (_link if ".so" in Path(source).suffixes else shutil.copy2)(source, destination)


def _share_built_ops(package):
    """A copy would compile each op again for minutes, since its sources, or torch's headers, have another path.

    So it is handed those that `make test` has built, in the file where DeepSpeed's setup.py keeps such facts.
    """
    built = [str(file) for name in ("pin_memory", "async_io") if (file := OPS / name / f"{name}.so").exists()]
    facts = package / "git_version_info_installed.py"
    text = facts.read_text()
    facts.unlink()
    facts.write_text(text + _LOAD_OPS.format(files=built))
