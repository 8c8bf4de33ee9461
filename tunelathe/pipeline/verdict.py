"""What the gate decided, as a run's record keeps it."""

from typing import Literal

from pydantic import BaseModel, computed_field

from tunelathe.pipeline.figures import Figures


class FindingFigures(Figures, extra="allow"):
    value: float | None = None
    limit: float | None = None
    rival: float | None = None
    """The incumbent's value."""
    interval: list[float] | None = None
    rows: int | None = None
    rows_needed: int | None = None
    lost: list[str] | dict[str, str] = []
    """The labels that fell, or why each other engine lost."""
    unsure: list[str] = []
    alias: str | None = None
    version: int | None = None
    steps: list[str | None] = []
    """The steps whose predictions were compared: the candidate's, and the incumbent's."""


class Finding(BaseModel):
    """What one rule found."""

    rule: str
    passed: bool
    text: str
    undecided: bool = False
    """Whether it fails only for want of rows."""
    figures: FindingFigures = FindingFigures()
    outline: str | None = None
    """What is sent out in place of the text and the figures, where those hold a row's own text."""

    def sendable(self) -> "Finding":
        if self.outline is None:
            return self
        return Finding(rule=self.rule, passed=self.passed, undecided=self.undecided, text=self.outline)


class Verdict(BaseModel):
    passed: bool
    reasons: list[str]
    """The text of each rule that failed."""
    promoted: bool
    engine: str
    """The title of what was judged."""
    metric: str
    alias: str | None
    version: int | None
    rules: list[Finding]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def outcome(self) -> Literal["passed", "refused", "undecided"]:
        """`undecided` is a refusal in which no rule was shown to be broken."""
        if self.passed:
            return "passed"
        return "undecided" if all(finding.passed or finding.undecided for finding in self.rules) else "refused"

    def sendable(self) -> "Verdict":
        rules = [finding.sendable() for finding in self.rules]
        reasons = [finding.text for finding in rules if not finding.passed]
        return self.model_copy(update={"rules": rules, "reasons": reasons})
