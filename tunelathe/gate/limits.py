"""Compares a candidate's figures with fixed limits, most of which the recipe sets."""

from collections.abc import Sequence

from tunelathe.gate.comparison import ROUNDING
from tunelathe.intervals import mean_interval
from tunelathe.metrics.prediction import Prediction
from tunelathe.pipeline.figures import Deferral, LoadFigures
from tunelathe.pipeline.verdict import Finding, FindingFigures
from tunelathe.recipe.gate import Gate

_MOST_ENDLESS = 0.05
_FALSE_ALARMS = 0.01


def limits(
    gate: Gate, metric: str, score: float | None, tuned_score: float | None, load: LoadFigures | None
) -> list[Finding]:
    """A finding for each limit that the recipe sets. There must be a score even if it sets none."""
    loss = None if score is None or tuned_score is None else tuned_score - score
    at_once = f" with {load.concurrency} at once" if load else ""
    timed = f" of {load.requests} requests" if load and load.requests else ""
    rate = load.output_tokens_per_s if load else None
    measured = [
        ("at_least", metric, score, "{:.1%}"),
        ("max_quantization_loss", f"The {metric} lost to quantization", loss, "{:.1%}"),
        ("max_latency_ms", f"The p99 latency{timed}{at_once}", load.latency_ms.p99 if load else None, "{:,.1f} ms"),
        ("min_tokens_per_s", f"The throughput{at_once}", rate, "{:,.1f} tokens/s"),
    ]
    findings = [
        _limit(key, what, value, form, getattr(gate, key))
        for key, what, value, form in measured
        if getattr(gate, key) is not None
    ]
    if score is None and gate.at_least is None:
        text = f"No held-out row has a {metric} score. Add held-out rows, or choose another gate.metric."
        findings.append(Finding(rule="metric", passed=False, text=text))
    return findings


def deferral_findings(gate: Gate, deferral: Deferral | None) -> list[Finding]:
    """The floor on coverage, and a budget that the held-out rows show to be broken."""
    findings = []
    if gate.min_coverage is not None:
        coverage = deferral.coverage if deferral else None
        findings.append(_limit("min_coverage", "The share that is answered", coverage, "{:.1%}", gate.min_coverage))
    if deferral and deferral.error:
        from scipy.stats import binom

        errors = round(deferral.error * deferral.rows)
        if binom.sf(errors - 1, deferral.rows, deferral.max_error) < _FALSE_ALARMS:
            text = (
                f"It answers {errors:,} of the {deferral.rows:,} held-out rows wrongly, which breaks defer.max_error "
                "by more than chance. The calibration rows are unlike them: draw defer.data from the same traffic."
            )
            figures = FindingFigures(value=deferral.error, limit=deferral.max_error, rows=deferral.rows)
            findings.append(Finding(rule="error_budget", passed=False, text=text, figures=figures))
    return findings


def _limit(key: str, what: str, value: float | None, form: str, limit: float) -> Finding:
    figures = FindingFigures(value=value, limit=limit)
    if value is None:
        return Finding(rule=key, passed=False, text=f"{what} was not measured, so gate.{key} fails.", figures=figures)
    if key.startswith("max_"):
        passed = value <= limit + ROUNDING
        relation = "within" if passed else "above"
    else:
        passed = value >= limit - ROUNDING
        relation = "at or above" if passed else "below"
    text = f"{what} is {form.format(value)}, {relation} the {form.format(limit)} of gate.{key}."
    return Finding(rule=key, passed=passed, text=text, figures=figures)


def endless_finding(endless: Sequence[bool], allowed: float = 0) -> Finding | None:
    """Refuse a candidate whose replies are proven to run on more often than one in twenty, or than is `allowed`."""
    limit = max(_MOST_ENDLESS, allowed)
    if not endless or mean_interval(endless)[0] <= limit:
        return None
    text = (
        f"{sum(endless):,} of its {len(endless):,} replies did not end, and were cut off. Raise train.epochs, or "
        "benchmark.max_new_tokens if right replies can be much longer than the held-out answers."
    )
    figures = FindingFigures(value=sum(endless) / len(endless), limit=limit, rows=len(endless))
    return Finding(rule="replies_end", passed=False, text=text, figures=figures)


def running_on(predictions: Sequence[Prediction], *, has_own_limit: bool) -> list[bool]:
    """Whether each reply had to be cut off. One that the recipe's limit cut short of its answer's length is excused."""
    return [not (row.stopped or (has_own_limit and len(row.reply) < len(row.reference))) for row in predictions]
