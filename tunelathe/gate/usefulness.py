"""Sets a candidate beside what is no version: the base model, a guess, the baseline, its teacher and its weights."""

import statistics
from collections.abc import Sequence

from tunelathe.gate.comparison import Comparison, points, rescored, telling
from tunelathe.gate.regression import MORE_ROWS
from tunelathe.metrics.built_in import METRICS, Answer
from tunelathe.metrics.prediction import Compared, Pair, Prediction
from tunelathe.metrics.tool_calls import calls_in_text
from tunelathe.pipeline.verdict import Finding

_TRAIN_MORE = "Raise train.epochs, set `search: auto`, or add training rows."
_EXACT = "exact_match"


def base_finding(pairs: Sequence[Pair], metric: str, *, has_labels: bool, strict: bool) -> Finding | None:
    """A first version scores more than the model that it was tuned from."""
    return _beats("base", "the base model", pairs, metric, has_labels=has_labels, needs_proof=strict)


def guess_finding(
    predictions: Sequence[Prediction], metric: str, *, has_labels: bool, needs_proof: bool
) -> Finding | None:
    """A model scores more than a guess. One that has learned nothing often does so by luck, unless it needs proof."""
    if all(row.compared is None for row in predictions):
        pairs = [(row, Prediction(scores={metric: 0.5})) for row in predictions]
        return _beats("guess", "a coin toss", pairs, metric, has_labels=False, needs_proof=needs_proof)
    if metric not in METRICS or metric == "valid_json":  # by which a constant reply may well be perfect
        if not has_labels:
            return None
        metric = _EXACT
    answers = [_answer_of(row) for row in predictions]
    keys = [repr((answer.text.strip(), answer.calls)) for answer in answers]
    commonest = answers[keys.index(statistics.mode(keys))]
    pairs = [(row, _guessed(commonest, row, metric)) for row in predictions]
    rival = "always giving the commonest answer"
    return _beats("guess", rival, rescored(pairs, metric), metric, has_labels=has_labels, needs_proof=needs_proof)


def baseline_finding(pairs: Sequence[Pair], metric: str, name: str, *, beats_production: bool) -> Finding | None:
    """A candidate is not proven worse than the baseline, unless it is at least a step up from production."""
    comparison = Comparison.of(pairs, metric) or Comparison.of(rescored(pairs, _EXACT), _EXACT)
    if comparison is None:
        return None
    text = comparison.described(f"the baseline ({name})")
    if not comparison.is_proven_worse:
        text += " That loss could be chance." if comparison.ours < comparison.theirs else ""
    elif beats_production:
        text += f" It loses to that, but it beats production, so it is not held back. {_TRAIN_MORE}"
    else:
        text += f" So a simple classifier that is fitted in seconds does better. {_TRAIN_MORE}"
    passed = beats_production or not comparison.is_proven_worse
    return Finding(rule="baseline", passed=passed, text=text, figures=comparison.figures)


def teacher_finding(pairs: Sequence[Pair], metric: str, limit: float) -> Finding | None:
    """A student is not proven to be further below its teacher than the limit."""
    comparison = telling(pairs, metric)
    if comparison is None:
        return None
    is_far_below = comparison.difference.interval(one_sided=True)[1] < -limit
    text = comparison.described("its teacher")
    if is_far_below:
        text += f" That is further below it than the {points(limit)} of gate.max_teacher_gap. {_TRAIN_MORE}"
    return Finding(rule="max_teacher_gap", passed=not is_far_below, text=text, figures=comparison.figures)


def engine_finding(pairs: Sequence[Pair], metric: str, margin: float) -> Finding | None:
    """An engine does not score below the tuned model by more than the margin, and by more than chance."""
    comparison = telling(pairs, metric)
    if comparison is None:
        return None
    is_broken = comparison.is_proven_worse and comparison.difference.mean < -margin
    text = comparison.described("the tuned model")
    if is_broken:
        text += " So building the engine lost quality. Choose a finer quantization, or set `engines: auto`."
    return Finding(rule="engine", passed=not is_broken, text=text, figures=comparison.figures)


def _beats(
    rule: str, rival: str, pairs: Sequence[Pair], metric: str, *, has_labels: bool, needs_proof: bool
) -> Finding | None:
    is_free_text = metric == _EXACT and not has_labels
    comparison = telling(pairs, metric) if is_free_text else Comparison.of(pairs, metric)
    if comparison is None:
        return None
    passed = comparison.is_proven_better if needs_proof else comparison.is_ahead
    is_undecided = comparison.is_ahead and not passed
    text = comparison.described(rival)
    if is_undecided:
        text += f" A model must beat that, and on so few rows this lead could be chance. {MORE_ROWS}"
    elif not passed:
        text += f" A model must beat that. {_TRAIN_MORE}"
    return Finding(rule=rule, passed=passed, undecided=is_undecided, text=text, figures=comparison.figures)


def _answer_of(row: Prediction) -> Answer:
    text = row.compared.answer if row.compared else ""
    return Answer(text, row.tool_calls or calls_in_text(text), is_call=bool(row.tool_calls))


def _guessed(reply: Answer, row: Prediction, metric: str) -> Prediction:
    answer = _answer_of(row)
    compared = Compared(reply=reply.text, answer=answer.text)
    return Prediction(scores={metric: METRICS[metric](reply, answer)}, compared=compared, has_tags=row.has_tags)
