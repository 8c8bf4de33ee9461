"""Fits a confidence to replies that are known to be right or wrong, certifies a threshold on it, and judges both."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from tunelathe.recipe.defer import RISK
from tunelathe.work.certificate import OWN_ODDS, Certificate, Evidence

_BINS = 10


def fit_confidence(evidence: Sequence[Evidence], is_right: Sequence[bool]) -> Certificate:
    """A logistic regression that is drawn towards the model's own odds, so that few rows move it little."""
    from scipy.optimize import minimize
    from scipy.special import expit

    if len(evidence) < 2:
        return Certificate()
    values = np.array([each[: len(OWN_ODDS)] for each in evidence])
    right = np.array(is_right)
    mean = values.mean(0)
    spread = np.maximum(values.std(0), 1e-3)
    features = np.column_stack([(values - mean) / spread, np.ones(len(values))])
    prior = np.array([*(spread * OWN_ODDS), mean @ OWN_ODDS])
    doubt = np.maximum(1, np.abs(prior) / 2)

    def cost(weights: np.ndarray) -> tuple[float, np.ndarray]:
        log_odds = features @ weights
        pull = (weights - prior) / doubt
        loss = np.logaddexp(0, np.where(right, -log_odds, log_odds)).sum() + pull @ pull / 2
        return loss, features.T @ (expit(log_odds) - right) + pull / doubt

    bounds = [(0, None)] * len(OWN_ODDS) + [(None, None)]  # more evidence never lowers it
    *fitted, bias = minimize(cost, prior, jac=True, bounds=bounds).x
    weights = fitted / spread
    return Certificate(weights=tuple(weights.round(4).tolist()), bias=round(float(bias - weights @ mean), 4))


def certified_threshold(confidences: npt.ArrayLike, is_wrong: npt.ArrayLike, max_error: float) -> float | None:
    """The lowest threshold at which the exact binomial bound keeps the budget. None if it holds for none.

    Errors only grow as the threshold falls, so trying each in turn needs no correction.
    """
    from scipy.stats import binom

    scores = np.asarray(confidences, float)
    allowed = int((binom.cdf(np.arange(len(scores) + 1), len(scores), max_error) <= RISK).sum()) - 1
    if allowed < 0:
        return None
    wrong = np.sort(scores[np.asarray(is_wrong, bool)])[::-1]
    if len(wrong) <= allowed:
        return 0.0
    above = scores[scores > wrong[allowed]]
    # Halfway to the next row, so that no rounding on another machine moves a calibration row across it.
    return float((wrong[allowed] + above.min()) / 2) if len(above) else None


def calibration_error(confidences: np.ndarray, is_right: np.ndarray) -> float:
    """The expected calibration error, in ten bins of equal width."""
    bins = np.minimum((confidences * _BINS).astype(int), _BINS - 1)
    return float(np.abs(np.bincount(bins, confidences - is_right)).sum() / len(confidences))


def auroc(confidences: np.ndarray, is_right: np.ndarray) -> float | None:
    """How often a right reply is surer than a wrong one."""
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score(is_right, confidences)) if 0 < is_right.sum() < len(is_right) else None


def error_against_coverage(confidences: np.ndarray, is_right: np.ndarray, points: int = 50) -> list[list[float]]:
    """The share of rows that is answered, and the share that is answered wrongly, as the threshold falls."""
    errors = np.cumsum(~is_right[np.argsort(-confidences, kind="stable")])
    answered = np.unique(np.linspace(1, len(errors), points).round().astype(int))
    return (np.column_stack([answered, errors[answered - 1]]) / len(errors)).round(4).tolist()  # type: ignore[no-any-return]
