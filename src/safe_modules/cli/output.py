"""What the commands print. It is plain text, and needs nothing but the standard library."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator


def printable(text: str) -> str:
    """Control characters, and bytes of a name that are not text, are spelled out."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def width() -> int:
    """COLUMNS, or else the terminal's, or else 80."""
    return max(shutil.get_terminal_size().columns, 20)


def fit(text: str, indent: int = 0) -> str:
    """One paragraph, wrapped. In a pipe it stays on one line for `grep`, unless COLUMNS is set.

    A word is never broken, so that ids, paths and links can be copied.
    """
    encoding = sys.stdout.encoding or "utf-8"
    text = " " * indent + printable(text.replace("\n", " ")).encode(encoding, "backslashreplace").decode(encoding)
    if not (sys.stdout.isatty() or os.environ.get("COLUMNS")):
        return text
    hanging = " " * (indent + 2)
    return textwrap.fill(text, width(), subsequent_indent=hanging, break_long_words=False, break_on_hyphens=False)


def print_block(heading: str, lines: Iterable[str] = (), indent: int = 0) -> None:
    print(fit(heading, indent), *(fit(line, indent + 2) for line in lines), sep="\n")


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
