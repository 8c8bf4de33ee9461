"""Chooses the fastest engine that passes every rule of the gate, and says why each other one lost."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tunelathe.pipeline.verdict import Finding, FindingFigures

_NEAR_TIE = 1.1  # timings differ by about this much from run to run


@dataclass(frozen=True)
class Contender:
    name: str
    milliseconds: float | None
    """Its median held-out request."""
    findings: list[Finding]
    is_like_production: bool = False

    @property
    def faults(self) -> list[str]:
        failed = [finding.sendable().text for finding in self.findings if not finding.passed]
        return failed + ([] if self.milliseconds else ["It was not timed."])

    @property
    def is_shown_unfit(self) -> bool:
        return not (self.milliseconds and all(finding.passed or finding.undecided for finding in self.findings))


def choose_fastest(contenders: Sequence[Contender]) -> tuple[Contender, Finding]:
    """If none passes, the one with the fewest faults is returned, with a finding that fails."""
    ranked = sorted(contenders, key=lambda each: (each.is_shown_unfit, len(each.faults), each.milliseconds or math.inf))
    chosen = fastest = ranked[0]
    if fastest.faults:
        text = "No engine passes every rule." + ("" if fastest.milliseconds else f" {fastest.name} was not timed.")
    else:
        slowest = _NEAR_TIE * (fastest.milliseconds or 0)
        near = [each for each in ranked if not each.faults and (each.milliseconds or 0) <= slowest]
        chosen = next((each for each in near if each.is_like_production), fastest)
        how = "the fastest" if chosen is fastest else "production's kind, and nearly the fastest"
        text = (
            f"{chosen.name} is {how} of the engines that pass every rule, at {chosen.milliseconds:,.1f} ms a request."
        )
    lost = {
        each.name: each.faults[0] if each.faults else f"It takes {each.milliseconds:,.1f} ms."
        for each in ranked
        if each is not chosen
    }
    text += "".join(f" {name} lost: {why}" for name, why in lost.items())
    figures = FindingFigures(lost=lost)
    is_undecided = bool(chosen.faults) and not chosen.is_shown_unfit
    return chosen, Finding(rule="fastest", passed=not chosen.faults, undecided=is_undecided, text=text, figures=figures)
