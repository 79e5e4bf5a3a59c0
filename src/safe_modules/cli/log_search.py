"""Searches a job's log, as a launcher wrote it, for the records' symptoms and for our own lines.

Time is linear in the log, since no pattern here can backtrack, and memory does not grow with it.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from safe_modules.engine.fix import Fix

_CHUNK, _OVERLAP, _EXCERPT, _MOST_IDS = 1 << 20, 1 << 12, 300, 1000
_COLOUR = re.compile(rb"\x1b\[[0-9;?]{0,30}[A-Za-z]")
# Another rank's whole line, or only its prefix, may land in the middle of a message.
_PREFIX = rb"\[(?:rank|default)\d{1,6}\]: ?"
_INTRUDING_LINE = re.compile(rb"(?<=[^\r\n])" + _PREFIX + rb"[^\r\n]*(?:\r?\n(?:" + _PREFIX + rb")?)?")
_INTRUDING_PREFIX = re.compile(_PREFIX)
_OURS = b"safe_modules: "
_OUR_LINE = re.compile(_OURS + rb"(?:\[([a-z0-9.-]{1,60})\] )?(rank (\d{1,6}))[:,]")  # A drop-in has no id.


class Sighting(NamedTuple):
    fix: Fix
    line: int
    text: str


@dataclasses.dataclass
class OurLine:
    """The first that one fix logged, and every rank that logged one."""

    line: int
    text: str
    ranks: set[int]


@dataclasses.dataclass
class Findings:
    symptoms: list[Sighting] = dataclasses.field(default_factory=list)
    """The first sighting of each fault that the log tells from all others."""

    candidates: list[Sighting] = dataclasses.field(default_factory=list)
    """Those whose error has other causes too, unless a symptom explains its line."""

    ours: dict[str | None, OurLine] = dataclasses.field(default_factory=dict)


class _Phrase(NamedTuple):
    context: bytes
    """What must stand shortly before the line."""

    parts: list[bytes]


def _phrase(text: str) -> _Phrase:
    context, _, line = text.encode().rpartition(b"\n")
    return _Phrase(context, line.split(b"..."))


def _terms(rule: str) -> dict[str, bool]:
    """Whether each must be in the log, or must not. The first is the error itself."""
    return {each.removeprefix("!"): not each.startswith("!") for each in rule.split(" && ")}


def _sighting(fix: Fix, rules: Iterable[str], seen: dict[str, tuple[int, str]]) -> Sighting | None:
    met = (terms for terms in map(_terms, rules) if all((words in seen) == must for words, must in terms.items()))
    return min((Sighting(fix, *seen[next(iter(terms))]) for terms in met), key=lambda each: each.line, default=None)


def search(log: Any, fixes: Iterable[Fix]) -> Findings:
    """`log` has a `read` that gives bytes."""
    fixes = list(fixes)
    rules = [rule for fix in fixes for rule in (*fix.log_lines, *fix.shared_lines)]
    wanted = {words: _phrase(words) for rule in rules for words in _terms(rule)}
    seen: dict[str, tuple[int, str]] = {}
    findings, tail, lines_before = Findings(), b"", 0
    while chunk := log.read(_CHUNK):
        # The symptoms are ASCII, so UTF-16 in either byte order differs from UTF-8 only by its zeros.
        text = tail + chunk.replace(b"\0", b"")
        text = text.replace("\N{NO-BREAK SPACE}".encode(), b" ")  # A log copied from a web page has them.
        text = _COLOUR.sub(b"", text) if b"\x1b" in text else text
        _note_our_lines(text, lines_before, findings.ours)
        for reading in _readings(text):
            for words, phrase in list(wanted.items()):
                if (place := _find(phrase, reading)) is not None:
                    del wanted[words]
                    line = lines_before + reading.count(b"\n", 0, place) + 1
                    seen[words] = line, _excerpt(reading, place, _EXCERPT // 3)
        tail = text[-_OVERLAP:]
        lines_before += text.count(b"\n") - tail.count(b"\n")
    findings.symptoms = [each for fix in fixes if (each := _sighting(fix, fix.log_lines, seen))]
    named, explained = ({each[field] for each in findings.symptoms} for field in (0, 1))
    candidates = (_sighting(fix, fix.shared_lines, seen) for fix in fixes if fix not in named)
    findings.candidates = [each for each in candidates if each and each.line not in explained]
    return findings


def _readings(text: bytes) -> Iterator[bytes]:
    yield text
    if any(text.count(mark, 1) > text.count(b"\n" + mark) for mark in (b"[rank", b"[default")):
        yield _INTRUDING_PREFIX.sub(b"", text)
        yield _INTRUDING_LINE.sub(b"", text)


def _find(phrase: _Phrase, text: bytes) -> int | None:
    """Where the parts first come in order on one line, unless a fix is quoting there what it has prevented."""
    context, parts = phrase
    if not all(part in text for part in sorted([context, *parts], key=len, reverse=True)):
        return None
    start = 0
    for line in text.splitlines(keepends=True):
        is_match = (first := line.find(parts[0])) >= 0 and _OURS not in line[:first] and _come_in_order(parts, line)
        if is_match and context in text[max(start - _OVERLAP // 2, 0) : start]:
            return start + first
        start += len(line)
    return None


def _come_in_order(parts: list[bytes], line: bytes) -> bool:
    position = 0
    for part in parts:
        if (position := line.find(part, position)) < 0:
            return False
        position += len(part)
    return True


def _note_our_lines(text: bytes, lines_before: int, ours: dict[str | None, OurLine]) -> None:
    for match in _OUR_LINE.finditer(text):
        fix_id = match[1].decode() if match[1] else None
        if fix_id not in ours and len(ours) < _MOST_IDS:
            line = lines_before + text.count(b"\n", 0, match.start()) + 1
            ours[fix_id] = OurLine(line, _excerpt(text, match.start(2), 0), set())
        if fix_id in ours:
            ours[fix_id].ranks.add(int(match[3]))


def _excerpt(text: bytes, position: int, lead: int) -> str:
    before = re.split(rb"[\r\n]", text[max(position - lead, 0) : position])[-1]
    after = re.split(rb"[\r\n]", text[position : position + (_EXCERPT if lead else 3 * _EXCERPT) - len(before)])[0]
    return "".join(c if c.isprintable() else " " for c in (before + after).decode(errors="ignore")).strip()
