"""The gate's rules, as functions of figures. Each says what it found, and a figure that is missing fails its rule."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from tunelathe.intervals import Difference
from tunelathe.metrics.built_in import Answer, chrf
from tunelathe.metrics.labels import are_labels, label_pair
from tunelathe.privacy import FEWEST_SHARING_ROWS
from tunelathe.recipe.gate import Gate

_ROUNDING = 1e-9
_NEXT_TO_NOTHING = 0.1

Prediction = Mapping[str, Any]


class Finding(BaseModel):
    rule: str
    passed: bool
    text: str
    figures: dict[str, Any] = {}
    outline: str | None = None
    """What is sent out in place of the text and the figures, where those hold a row's own text."""


def limits(
    gate: Gate, metric: str, score: float | None, tuned_score: float | None, speed: Mapping[str, Any] | None
) -> list[Finding]:
    """The rules that compare one figure with a number in the recipe."""
    loss = None if score is None or tuned_score is None else tuned_score - score
    load = f" with {speed['concurrency']} at once" if speed else ""
    timed = f" of {speed['requests']} requests" if speed and speed.get("requests") else ""
    latency, rate = (speed["latency_ms"]["p99"], speed["output_tokens_per_s"]) if speed else (None, None)
    rules = [
        ("at_least", metric, score, "{:.1%}"),
        ("max_quantization_loss", f"The {metric} lost to quantization", loss, "{:.1%}"),
        ("max_latency_ms", f"The p99 latency{timed}{load}", latency, "{:,.1f} ms"),
        ("min_tokens_per_s", f"The throughput{load}", rate, "{:,.1f} tokens/s"),
    ]
    findings = [_limit(*rule, getattr(gate, rule[0])) for rule in rules if getattr(gate, rule[0]) is not None]
    if score is None and gate.at_least is None:
        text = f"No held-out row has a {metric} score. Add held-out rows, or choose another gate.metric."
        findings.append(Finding(rule="metric", passed=False, text=text))
    return findings


def _limit(rule: str, what: str, value: float | None, form: str, limit: float) -> Finding:
    figures, is_ceiling = {"value": value, "limit": limit}, rule.startswith("max_")
    if value is None:
        return Finding(rule=rule, passed=False, text=f"{what} was not measured, so gate.{rule} fails.", figures=figures)
    passed = value <= limit + _ROUNDING if is_ceiling else value >= limit - _ROUNDING
    relation = ("within" if passed else "above") if is_ceiling else ("at or above" if passed else "below")
    text = f"{what} is {form.format(value)}, {relation} the {form.format(limit)} of gate.{rule}."
    return Finding(rule=rule, passed=passed, text=text, figures=figures)


def comparisons(
    metric: str, margin: float, incumbent: str, ours: Sequence[Prediction], theirs: Sequence[Prediction]
) -> list[Finding]:
    """Compare two models' predictions for the same rows. A repeated row is no new evidence, so it counts once."""
    distinct = distinct_pairs(ours, theirs)

    def compared(name: str, score: Callable[[Prediction], float | None]) -> Finding:
        return no_regression(name, margin, incumbent, *([score(pair[side]) for pair in distinct] for side in (0, 1)))

    finding = compared(metric, lambda row: row["scores"].get(metric))
    if distinct and (repeats := len(ours) - len(distinct)):
        finding.text += f" {repeats:,} rows that repeat another were not counted."
    figures = finding.figures
    is_blind = finding.passed and figures["interval"][0] <= 0 and figures["rival"] <= _NEXT_TO_NOTHING
    if not is_blind or metric in ("chrf", "pair_accuracy"):
        return [finding]
    second = compared("chrf", lambda row: chrf(Answer(row["compared"]["reply"]), Answer(row["compared"]["answer"])))
    second.text = f"Both score so little by {metric} that it cannot tell them apart. {second.text}"
    return [finding, second]


def label_drop(limit: float, incumbent: str, ours: Sequence[Prediction], theirs: Sequence[Prediction]) -> Finding:
    """Refuse a version if some label's recall falls by more than the limit, on too many rows for that to be chance."""
    pairs = [(label_pair(one), label_pair(other)) for one, other in distinct_pairs(ours, theirs)]
    if not (pairs and are_labels([label_pair(row)[0] for row in ours])):
        cause = "The held-out answers are no closed set of labels" if pairs else f"{incumbent} was not scored"
        return Finding(rule="max_label_drop", passed=False, text=f"{cause}, so gate.max_label_drop fails.")
    hits: dict[str, list[tuple[bool, bool]]] = {}
    for (answer, reply), (their_answer, their_reply) in pairs:
        hits.setdefault(their_answer, []).append((reply == answer, their_reply == their_answer))
    lost, unsure = dict[str, str](), dict[str, str]()
    for label, rows in sorted(hits.items()):
        difference = Difference.of([new - old for new, old in rows])
        if -difference.mean > limit + _ROUNDING:
            new, old = map(sum, zip(*rows, strict=True))
            (lost if difference.interval()[1] < 0 else unsure)[label] = f"from {old} to {new} of {len(rows)}"
    allowed = f"the {100 * limit:g} points of gate.max_label_drop against {incumbent}"

    def worded(unnamed: Collection[str]) -> str:
        def listed(falls: dict[str, str]) -> str:
            return ", ".join(f"{'a rare label' if each in unnamed else each} {fall}" for each, fall in falls.items())

        if lost:
            text = f"Recall falls by more than {allowed}: {listed(lost)} rows right."
        else:
            text = f"No label's recall is shown to fall by more than {allowed}."
        if unsure:
            text += f" These fall further, on too few rows to tell it from chance: {listed(unsure)}."
        return text

    rare = {label for label in lost | unsure if len(hits[label]) < FEWEST_SHARING_ROWS}
    figures = {"limit": limit, "lost": list(lost), "unsure": list(unsure)}
    outline = worded(rare) if rare else None
    return Finding(rule="max_label_drop", passed=not lost, text=worded(()), figures=figures, outline=outline)


def distinct_pairs(ours: Sequence[Prediction], theirs: Sequence[Prediction]) -> list[tuple[Prediction, Prediction]]:
    pairs = zip(ours, theirs, strict=True) if ours and theirs else ()
    return list({_identity(one) or place: (one, other) for place, (one, other) in enumerate(pairs)}.values())


def _identity(row: Prediction) -> str | None:
    return repr((row["prompt"], row["reference"], row.get("tool_calls"))) if "prompt" in row else None


def rows_left_out(margin: float, incumbent: str, share: float, incumbent_share: float) -> Finding | None:
    """Refuse a run that leaves out more held-out rows than the incumbent did.

    A recipe could pass by dropping the held-out rows that it is worse on, as a lower data.max_length does.
    """
    if share - incumbent_share <= margin:
        return None
    text = (
        f"{share:.1%} of the held-out rows were left out when tokenizing, against {incumbent_share:.1%} for "
        f"{incumbent}, and a loss on those would go unseen. `tunelathe data` lists them: "
        "raise data.max_length, or remove them."
    )
    return Finding(rule="rows_left_out", passed=False, text=text, figures={"value": share, "rival": incumbent_share})


def no_regression(
    metric: str, margin: float, incumbent: str, ours: Sequence[float | None], theirs: Sequence[float | None]
) -> Finding:
    """Judge whether our scores are within the margin of theirs.

    The two lists are scores on the same rows, in the same order.
    """
    rows = zip(ours, theirs, strict=True) if ours and theirs else ()
    pairs = [(one, other) for one, other in rows if one is not None and other is not None]
    if not pairs:
        text = f"{incumbent} has no {metric} score on today's rows, so a regression cannot be ruled out."
        return Finding(rule="no_regression", passed=False, text=text)
    difference = Difference.of([one - other for one, other in pairs])
    (low, high), (new, old) = difference.interval(), (sum(side) / len(pairs) for side in zip(*pairs, strict=True))
    passed, needed = low > -margin, None
    text = (
        f"{metric} is {new:.1%} against {old:.1%} for {incumbent} on {len(pairs):,} rows: {100 * difference.mean:+.1f} "
        f"points, 95% interval {100 * low:+.1f} to {100 * high:+.1f}. "
    )
    allowed = f"the margin of {100 * margin:g} points"
    if passed:
        text += f"That rules out a loss of more than {allowed}."
    elif high < -margin:
        text += f"That is worse by more than {allowed}."
    elif difference.mean < -margin:
        needed = difference.rows_to_clear(-margin)
        text += f"A loss of more than {allowed} cannot be ruled out"
        text += f"; about {needed:,} rows like these would settle it." if needed else "."
    elif needed := difference.rows_to_clear(-margin):
        text += f"These are too few rows to tell whether that is within {allowed}; about {needed:,} would do."
    else:
        text += f"No number of rows like these would show that to be within {allowed}. Raise gate.margin."
    figures = {"value": new, "rival": old, "interval": [low, high], "rows": len(pairs), "rows_needed": needed}
    return Finding(rule="no_regression", passed=passed, text=text, figures=figures)
