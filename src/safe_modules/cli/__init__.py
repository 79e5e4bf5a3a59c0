"""Internal. The `safe-modules` command."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from types import ModuleType

import safe_modules
from safe_modules.cli.arguments import parser
from safe_modules.cli.output import printable


class UsageError(Exception):
    """The user's input is wrong. Printed without a traceback."""


def select(names: str | Sequence[str], source: str) -> set[str]:
    try:
        return safe_modules._registry.select(names, source)
    except ValueError as error:
        raise UsageError(error) from None


def allowed() -> set[str]:
    """The ids that the environment lets be turned on."""
    try:
        return safe_modules._registry.allowed()
    except ValueError as error:
        raise UsageError(error) from None


def try_fixes(ids: set[str]) -> None:
    """Turn them on to see their states. That is no job, so it is never strict and leaves no report."""
    safe_modules._registry.take_over(ids & allowed(), strict=False)


def _command(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"safe_modules.cli.{name.replace('-', '_')}_command")
    except ModuleNotFoundError as error:
        raise UsageError(f"this command needs {error.name}, which is not installed") from None


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    arguments = parser().parse_args(words, argparse.Namespace(words=words))
    try:
        return _command(arguments.name).main(arguments)
    except UsageError as error:
        print(printable(f"safe-modules {arguments.name}: {error}".replace("\n", " ")), file=sys.stderr)
        return 2
    except BrokenPipeError:  # As after `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
