"""How often the gate's rules promote simulated candidates, and how far 52 slightly worse retrains can drag a model.

Each row has a difficulty. A model is right where that plus its own noise is under its cut-off, so that two models
correlate at 0.9, and two of 90% differ on 6% of the rows. The held-out rows stay the same for all of one trial.
"""

from statistics import NormalDist

import numpy as np

from tunelathe.gate.lost_labels import fall_finding
from tunelathe.gate.regression import becomes_reference, regression_findings
from tunelathe.metrics.prediction import Compared, Prediction
from tunelathe.recipe.gate import USUAL_LABEL_DROP, Gate

METRIC = "exact_match"
ACCURACY = 0.9
CORRELATION = 0.9
SCORED = [Prediction(scores={METRIC: score}) for score in (0, 1)]


class HeldOut:
    def __init__(self, difficulty, generator):
        self._difficulty = difficulty
        self._generator = generator

    def hits(self, accuracy):
        """Which rows a new model of that accuracy gets right."""
        noise = self._generator.standard_normal(len(self._difficulty))
        hardness = CORRELATION**0.5 * self._difficulty + (1 - CORRELATION) ** 0.5 * noise
        return (hardness < NormalDist().inv_cdf(accuracy)).tolist()

    def predictions(self, accuracy):
        return [SCORED[hit] for hit in self.hits(accuracy)]


def passes(ours, theirs, *, strict=False):
    findings = regression_findings(list(zip(ours, theirs, strict=True)), METRIC, "it", Gate().margin, strict=strict)
    return all(finding.passed for finding in findings)


def promoted_share(rows, gain, trials, *, strict=False):
    generator = np.random.default_rng(0)
    sets = (HeldOut(generator.standard_normal(rows), generator) for _ in range(trials))
    return np.mean(
        [passes(each.predictions(ACCURACY + gain), each.predictions(ACCURACY), strict=strict) for each in sets]
    )


def loss_in_a_year(rows, trials, *, strict=False, has_reference=True):
    """The mean loss after 52 retrains, each half a point below production."""
    generator = np.random.default_rng(0)
    losses = []
    for _ in range(trials):
        held_out = HeldOut(generator.standard_normal(rows), generator)
        accuracy = ACCURACY
        production = reference = held_out.predictions(accuracy)
        for _ in range(52):
            candidate = held_out.predictions(accuracy - 0.005)
            if passes(candidate, production, strict=strict) and (not has_reference or passes(candidate, reference)):
                production = candidate
                accuracy -= 0.005
                if becomes_reference(list(zip(candidate, reference, strict=True)), METRIC):
                    reference = candidate
        losses.append(ACCURACY - accuracy)
    return np.mean(losses)


def label_refusals(labels, rows_each, accuracy, trials, *, loses_one=False):
    """How often a candidate is refused for a lost label. It is as good as production, but for the one that it loses.

    Half of a row's difficulty is its label's, so that some labels are close to a coin toss.
    """
    generator = np.random.default_rng(0)
    answers = [f"label {number}" for number in range(labels) for _ in range(rows_each)]
    replies = {
        (answer, hit): Prediction(scores={}, compared=Compared(reply=answer if hit else "", answer=answer))
        for answer in set(answers)
        for hit in (False, True)
    }
    refused = 0
    for _ in range(trials):
        shared = generator.standard_normal(labels).repeat(rows_each)
        held_out = HeldOut((shared + generator.standard_normal(len(answers))) / 2**0.5, generator)
        ours, theirs = held_out.hits(accuracy), held_out.hits(accuracy)
        if loses_one:
            ours[:rows_each] = [False] * rows_each
        sides = ([replies[row] for row in zip(answers, hits, strict=True)] for hits in (ours, theirs))
        refused += not fall_finding(list(zip(*sides, strict=True)), "it", USUAL_LABEL_DROP, has_labels=True).passed
    return refused / trials


def main():
    for gain, counts in {0.03: (72, 200), 0: (72, 200, 1000), -0.03: (72, 200), -0.05: (72, 200), -0.1: (72,)}.items():
        for rows in counts:
            usual, strict = (promoted_share(rows, gain, 5000, strict=each) for each in (False, True))
            print(f"{100 * gain:+.0f} points, {rows} rows: promoted {usual:.1%}, strict {strict:.1%}")
    for rows in (72, 1000, 3000):
        usual, strict = (loss_in_a_year(rows, 100, strict=each) for each in (False, True))
        alone = loss_in_a_year(rows, 100, strict=True, has_reference=False)
        print(f"A year, {rows} rows: loses {usual:.2%}, strict {strict:.2%}, strict with no reference {alone:.2%}")
    for accuracy in (0.9, 0.7):
        for rows in (3, 5, 10, 30, 100):
            equal, lost = (label_refusals(150, rows, accuracy, 300, loses_one=each) for each in (False, True))
            print(f"150 labels of {rows} rows at {accuracy:.0%}: refuses {equal:.1%}, or {lost:.1%} if one is lost")


if __name__ == "__main__":
    main()
