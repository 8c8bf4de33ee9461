"""The confidence's fit, and the exact bound of its threshold."""

import numpy as np
import pytest

from tunelathe.gate.limits import deferral_findings
from tunelathe.inference.evidence import label_evidence, token_evidence
from tunelathe.metrics.confidence import calibration_error, certified_threshold, fit_confidence
from tunelathe.pipeline.figures import Deferral
from tunelathe.recipe.defer import fewest_rows
from tunelathe.recipe.gate import Gate
from tunelathe.work.certificate import Certificate


@pytest.mark.parametrize(
    ("budget", "errors", "rows"), [(0.01, 0, 299), (0.02, 0, 149), (0.02, 5, 523), (0.05, 10, 336)]
)
def test_the_bound_is_exact(budget, errors, rows):
    def threshold(count):
        return certified_threshold(np.linspace(0.1, 1, count), np.arange(count) < errors, budget)

    assert threshold(rows) == 0
    assert threshold(rows - 1) != 0
    assert errors or fewest_rows(budget) == rows


def test_the_budget_is_broken_at_most_one_time_in_twenty():
    """A row is right as often as its confidence says, so the error above a threshold t is (1 - t)² / 2."""
    random = np.random.default_rng(0)
    samples = (random.random((2, 400)) for _ in range(1000))
    errors = np.array([(1 - certified_threshold(sure, draw > sure, 0.05)) ** 2 / 2 for sure, draw in samples])
    assert 0.01 < (errors > 0.05).mean() < 0.064
    assert errors.mean() > 0.025


def test_tied_errors_are_deferred_together():
    assert certified_threshold([0.9] * 50 + [0.5] * 50, [False] * 50 + [True] * 50, 0.1) == pytest.approx(0.7)
    assert certified_threshold([0.9] * 100, [False] * 50 + [True] * 50, 0.1) is None


def test_fitting_makes_an_overconfident_model_honest():
    random = np.random.default_rng(0)
    evidence = random.normal(4, 4, (3000, 3))
    is_right = random.random(3000) < 1 / (1 + np.exp(-evidence[:, 0] / 3))

    def error(certificate):
        return calibration_error(np.array([certificate.confidence(row) for row in evidence[500:]]), is_right[500:])

    assert error(fit_confidence(evidence[:500], is_right[:500])) < 0.04 < 0.1 < error(Certificate())


def test_unfitted_it_is_the_models_own_probability():
    assert Certificate().confidence(token_evidence(np.log([0.5, 0.8]).tolist())) == pytest.approx(0.4)
    (evidence,) = label_evidence(np.log([[0.2, 0.7, 0.1]]), are_tags=False)
    assert Certificate().confidence(evidence) == pytest.approx(0.7)
    assert Certificate().confidence(evidence, is_whole=False) == 0
    assert Certificate().confidence(token_evidence([0.0, 0.0])) > 0.9999


@pytest.mark.parametrize(("error", "is_refused"), [(0.028, False), (0.04, True)])
def test_the_gate_refuses_a_budget_that_the_held_out_rows_break(error, is_refused):
    deferral = Deferral(max_error=0.02, threshold=0.5, calibration_rows=500, rows=1000, coverage=0.9, error=error)
    assert [each.passed for each in deferral_findings(Gate(), deferral)] == [False] * is_refused
