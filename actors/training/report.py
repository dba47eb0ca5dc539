"""The account of an export."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(slots=True)
class ExportReport:
    """What an export wrote, and what it left out and why."""

    path: Path
    rows: int = 0
    left_out: dict[str, Counter[str]] = field(default_factory=dict)
    """For each kind of thing, such as `episode` or `step`, how many were left out for each reason."""
    warnings: list[str] = field(default_factory=list)

    def leave_out(self, kind: str, why: str) -> None:
        self.left_out.setdefault(kind, Counter())[why] += 1

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)

    def omissions(self) -> list[str]:
        return [
            f"{count:,} {kind}{'' if count == 1 else 's'}: {why}"
            for kind, reasons in self.left_out.items()
            for why, count in reasons.most_common()
        ]
