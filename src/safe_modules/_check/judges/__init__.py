"""One module for each check. A judge reads traces, needs no torch, and says "wrong" only with evidence.

This file has what a judge concludes, and the words that they share.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

NAMES = ("replicas", "data", "optimizer", "learning", "gradients", "updates", "resume", "hang")
PATCHING = "patching"

Verdict = Literal["wrong", "note", "verified", "not checked"]


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    detail: str
    """The evidence, what was compared, or why nothing was."""

    cause: str = ""
    cure: str = ""
    kinds: tuple[str, ...] = ()
    """For a check whose findings can be accepted one by one."""


def wrong(evidence: str, cause: str, cure: str) -> Finding:
    return Finding("wrong", evidence, cause, cure)


def note(evidence: str, cause: str, cure: str) -> Finding:
    return Finding("note", evidence, cause, cure)


def verified(extent: str) -> Finding:
    return Finding("verified", extent)


def not_checked(reason: str) -> Finding:
    return Finding("not checked", reason)


def gravest(findings: Iterable[Finding | None]) -> Finding:
    order = ("wrong", "note", "verified", "not checked")
    return min(filter(None, findings), key=lambda finding: order.index(finding.verdict))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith(('s', 'ch')) else 's'}"


def some(names: Iterable[str]) -> str:
    first, *others = names
    return f"{first} and {others[0] if len(others) == 1 else f'{len(others)} more'}" if others else first
