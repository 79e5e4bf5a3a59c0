"""Internal. The `safe-modules` command."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from types import ModuleType

import safe_modules


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="safe-modules", description="Fixes for known faults of distributed training.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {safe_modules.__version__}")
    commands = parser.add_subparsers(dest="name", required=True, metavar="COMMAND")
    reporting = argparse.ArgumentParser(add_help=False)
    reporting.add_argument("--json", action="store_true", help="print JSON instead of a table")

    commands.add_parser("list", parents=[reporting], help="show each fix, its symptom and its state here")
    doctor = commands.add_parser("doctor", parents=[reporting], help="reproduce each fault, stock and then patched")
    doctor.add_argument("ids", nargs="*", metavar="ID", help="a fix id or a library's name (default: all)")
    run = commands.add_parser("run", help="run a command with every Python process under it patched")
    run.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")
    explain = commands.add_parser(
        "explain", parents=[reporting], help="find known faults in a log, or describe one fix"
    )
    explain.add_argument("log", nargs="?", default="-", metavar="LOG | ID", help="default: standard input")
    verify = commands.add_parser("verify", parents=[reporting], help="check a checkpoint, or all those of a run")
    verify.add_argument("path", metavar="PATH")
    check = commands.add_parser("check-config", parents=[reporting], help="check a DeepSpeed config before a job")
    check.add_argument("file", metavar="FILE")
    check.add_argument("--model", metavar="NAME_OR_PATH", help="a transformers model; only its config is read")
    check.add_argument("--world-size", type=int, metavar="N", help="the number of ranks (default for partitions: 1)")
    return parser


class UsageError(Exception):
    """The user's input is wrong. Printed without a traceback."""


def select(names: str | Sequence[str], source: str) -> set[str]:
    try:
        return safe_modules._registry.select(names, source)
    except ValueError as error:
        raise UsageError(error) from None


def _command(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"safe_modules.cli.{name.replace('-', '_')}_command")
    except ModuleNotFoundError as error:
        raise UsageError(f"this command needs {error.name}, which is not installed") from None


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return _command(arguments.name).main(arguments)
    except UsageError as error:
        print(f"safe-modules {arguments.name}: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # As after `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
