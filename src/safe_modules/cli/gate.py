"""Which checks a team asks for, and which of their verdicts fail its pipeline."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from safe_modules._check.judges import NAMES, PATCHING, Finding
from safe_modules._check.judges.resume import KINDS


@dataclass(frozen=True)
class Gate:
    only: tuple[str, ...] = (*NAMES, PATCHING)
    required: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for option, names, known in (
            ("--only", self.only, (*NAMES, PATCHING)),
            ("--require", self.required, (*NAMES, PATCHING)),
            ("--ignore", self.ignored, (*NAMES, *KINDS)),
        ):
            if unknown := [name for name in names if name not in known]:
                raise ValueError(f"{option}: there is no {unknown[0]!r}. Choose from {', '.join(known)}")
        for name in self.required:
            if name not in self.only or name in self.ignored:
                raise ValueError(f"--require {name} contradicts {'--ignore' if name in self.only else '--only'}")

    def accepts(self, name: str, finding: Finding) -> bool:
        is_a_finding = finding.verdict in ("wrong", "note")
        return is_a_finding and (name in self.ignored or bool(finding.kinds and {*finding.kinds} <= {*self.ignored}))

    def failures(self, findings: Mapping[str, Finding], changes_run: bool | None) -> list[str]:
        """The names of the checks that fail."""
        failed = [
            name
            for name, each in findings.items()
            if (each.verdict == "wrong" or (name in self.required and each.verdict != "verified"))
            and not self.accepts(name, each)
        ]
        return failed + [PATCHING] * (PATCHING in self.required and changes_run is not False)
