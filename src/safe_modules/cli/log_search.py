"""Searches a job's log, as a launcher wrote it, for the records' symptoms. Memory does not grow with the log."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

from safe_modules.engine.fix import Fix

_CHUNK, _OVERLAP, _EXCERPT = 1 << 20, 1 << 12, 300
_WILDCARD = rb"[^\r\n]{0,300}?"
_COLOUR = re.compile(rb"\x1b\[[0-9;?]{0,30}[A-Za-z]")
# Another rank's whole line, or only its prefix, may land in the middle of a message.
_PREFIX = rb"\[(?:rank|default)\d{1,6}\]: ?"
_INTRUDING_LINE = re.compile(rb"(?<=[^\r\n])" + _PREFIX + rb"[^\r\n]{0,2000}\r?\n(?:" + _PREFIX + rb")?")
_INTRUDING_PREFIX = re.compile(_PREFIX)
_OURS = b"safe_modules: ["


class Sighting(NamedTuple):
    fix: Fix
    line: int
    text: str


class _Phrase(NamedTuple):
    anchor: bytes
    """Its longest literal part, which is much quicker to look for."""
    pattern: re.Pattern[bytes]


def _phrase(text: str) -> _Phrase:
    parts = text.encode().split(b"...")
    return _Phrase(max(parts, key=len), re.compile(_WILDCARD.join(map(re.escape, parts))))


def search(log: BinaryIO, fixes: Iterable[Fix]) -> Iterator[Sighting]:
    """The first sighting of each fault."""
    wanted = {fix: [_phrase(text) for text in fix.log_lines] for fix in fixes if fix.log_lines}
    tail, lines_before = b"", 0
    while chunk := log.read(_CHUNK):
        # The symptoms are ASCII, so UTF-16 in either byte order differs from UTF-8 only by its zeros.
        text = tail + chunk.replace(b"\0", b"")
        text = text.replace("\N{NO-BREAK SPACE}".encode(), b" ")  # A log copied from a web page has them.
        text = _COLOUR.sub(b"", text) if b"\x1b" in text else text
        readings = list(_readings(text))
        for fix, phrases in list(wanted.items()):
            if found := next(
                filter(None, (_find(phrase, reading) for reading in readings for phrase in phrases)), None
            ):
                del wanted[fix]
                yield Sighting(fix, lines_before + found[0], found[1])
        tail = text[-_OVERLAP:]
        lines_before += text.count(b"\n") - tail.count(b"\n")


def _readings(text: bytes) -> Iterator[bytes]:
    yield text
    if any(text.count(mark, 1) > text.count(b"\n" + mark) for mark in (b"[rank", b"[default")):
        yield _INTRUDING_PREFIX.sub(b"", text)
        yield _INTRUDING_LINE.sub(b"", text)


def _find(phrase: _Phrase, text: bytes) -> tuple[int, str] | None:
    for match in phrase.pattern.finditer(text) if phrase.anchor in text else ():
        start = max(text.rfind(b"\n", 0, match.start()), text.rfind(b"\r", 0, match.start())) + 1
        if _OURS not in text[start : match.start()]:  # A fix that quotes what it has prevented.
            line = text[max(start, match.start() - _EXCERPT // 3) :][:_EXCERPT].splitlines()[0]
            printable = "".join(c if c.isprintable() else " " for c in line.decode(errors="ignore"))
            return text.count(b"\n", 0, match.start()) + 1, printable.strip()
    return None
