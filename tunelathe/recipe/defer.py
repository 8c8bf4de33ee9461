"""The recipe's `defer` block."""

import math
from typing import Annotated

from pydantic import Field, field_validator

from tunelathe.recipe.base import Number, Settings
from tunelathe.recipe.data import Source, Sources

RISK = 0.05
"""The chance that a certified threshold breaks its budget."""
CALIBRATION_SHARE = 0.2
"""The most of the training rows that is split off."""
_EXPECTED_ERRORS = 20
"""With rows for so many errors, the bound costs little coverage."""


class Defer(Settings):
    max_error: Annotated[Number, Field(ge=0.001, lt=1)]
    """At most this share of all requests is answered and wrong, with 95% confidence: 0.02 is 2%."""
    data: Sources = []
    """The rows that set the threshold, drawn at random from the traffic. By default they are split off the training
    rows."""

    @field_validator("data")
    @classmethod
    def _check_sources(cls, sources: list[Source]) -> list[Source]:
        if any(source.teacher or source.weight for source in sources):
            raise ValueError("`teacher` and `weight` are for data.train. Remove them, or leave defer.data out.")
        return sources

    @property
    def rows_to_split_off(self) -> int:
        """At most."""
        return 0 if self.data else wanted_rows(self.max_error)


def wanted_rows(max_error: float) -> int:
    return math.ceil(_EXPECTED_ERRORS / max_error)


def calibration_rows(training_rows: int, teaching_rows: int) -> int:
    """The most that may be split off. Half of the random sample stays, so that training sees easy requests too."""
    return min(int(CALIBRATION_SHARE * training_rows), (training_rows - teaching_rows) // 2)


def fewest_rows(max_error: float) -> int:
    """The calibration rows that it takes to prove a budget, even if none of them is answered wrongly."""
    return math.ceil(math.log(RISK) / math.log1p(-max_error))


def too_few_rows(rows: int, max_error: float, *, are_split_off: bool) -> list[str]:
    needed = fewest_rows(max_error)
    if rows >= needed:
        return []
    remedy = f"Give about {needed / CALIBRATION_SHARE:,.0f} training rows, or set" if are_split_off else "Add rows to"
    return [
        f"With {rows:,} calibration rows, defer.max_error cannot be proven, so every request is deferred. It takes "
        f"at least {needed:,}, and a few times as many to answer most requests. {remedy} defer.data, or raise "
        "defer.max_error."
    ]
