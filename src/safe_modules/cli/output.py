"""What the reporting commands print."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text


def printable(text: str) -> str:
    """Control characters, and bytes of a name that are not text, are spelled out."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], unbroken_columns: int = 2) -> None:
    """Print cells as plain text, never as markup. The first columns are not wrapped, so they can be copied."""
    table = Table(show_lines=True)
    for position, heading in enumerate(headings):
        table.add_column(heading, no_wrap=position < unbroken_columns, overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """DeepSpeed prints while it is imported, some of it from subprocesses, which would corrupt our JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
