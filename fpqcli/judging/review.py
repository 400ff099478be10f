"""What a rule over a whole model gives back."""

from dataclasses import dataclass, field

from fpqcli.findings import Finding


@dataclass
class Review:
    """What was found, and what could not be looked at."""

    findings: list[Finding] = field(default_factory=list)
    #: As in a `Verdict`.
    not_checked: list[str] = field(default_factory=list)

    def add(self, other: "Review") -> None:
        """Takes in another rule's results."""
        self.findings += other.findings
        self.not_checked += other.not_checked

    def leave_out(self, names: list[str], what: str) -> None:
        """Notes any tensors or settings that were not checked. `what` ends "x and 2 more, ..."."""
        if names:
            more = f" and {len(names) - 1:,} more" * (len(names) > 1)
            self.not_checked.append(f"{names[0]}{more}, {what}")
