"""The recipe's `gate` block."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field, field_validator

from tunelathe.recipe.base import Count, Name, Number, Settings
from tunelathe.recipe.benchmark import Metric

PRODUCTION, FASTEST = "production", "fastest"
USUAL_QUANTIZATION_LOSS = 0.01
USUAL_LABEL_DROP = 0.05
NOT_AN_ALIAS = re.compile(r"latest|v?\d+")


def _check_share(value: float) -> float:
    if value > 1:
        raise ValueError(f"scores run from 0 to 1, so {value:g} points are written {value / 100:g}")
    return value


_Share = Annotated[Number, Field(ge=0, json_schema_extra={"maximum": 1}), AfterValidator(_check_share)]
_Positive = Annotated[Number, Field(gt=0)]


class Gate(Settings):
    engine: Name | None = None
    """What is judged and promoted. `fastest`, the default with several engines, is the fastest that passes every rule.
    With no engine, it is the tuned model."""
    metric: Metric | None = None
    """Any metric. The default is the first of benchmark.metrics, or `pair_accuracy` for a reward model."""
    at_least: _Share | None = None
    """A floor on the metric, which runs from 0 to 1."""
    margin: _Share = 0.02
    """How much worse than production may pass: 0.02 is 2 points."""
    strict: bool = False
    """Promote only what is proven to be within `margin`. Without it, getting more rows better than worse will do."""
    max_label_drop: _Share | None = None
    """How far any one label's recall, or JSON field's F1, may fall below production's. The default is 0.05."""
    max_teacher_gap: _Share = 0.1
    """How far a student may score below its teacher."""
    max_quantization_loss: _Share | None = None
    """How far the engine may score below the tuned model. With `fastest`, the default is 0.01. Otherwise it is
    `margin`, for a loss that is more than chance."""
    min_coverage: _Share | None = None
    """With `defer`, a floor on the share of held-out rows that is answered, and not deferred."""
    max_latency_ms: _Positive | None = None
    """A ceiling on the time of a whole request, at p99."""
    min_tokens_per_s: _Positive | None = None
    """A floor on output tokens per second."""
    concurrency: Count | None = None
    """The load at which speed is judged. The default is the first of benchmark.concurrency."""
    promote: Name | None = PRODUCTION
    """The alias that moves when every rule holds; null only judges."""

    @property
    def is_about_an_engine(self) -> bool:
        limits = (self.max_quantization_loss, self.max_latency_ms, self.min_tokens_per_s)
        return self.engine not in (None, "model") or any(limit is not None for limit in limits)

    @field_validator("promote")
    @classmethod
    def _check_alias(cls, alias: str | None) -> str | None:
        if alias and NOT_AN_ALIAS.fullmatch(alias):
            raise ValueError(f"'{alias}' already names a version. Use a word such as production.")
        return alias
