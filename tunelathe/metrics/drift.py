"""An alarm for a broken error budget, which may be read after every audit (e-detectors; Shin et al. 2022)."""

import statistics

ROWS_BETWEEN_FALSE_ALARMS = 100_000
"""At least, on average, while the budget holds. A version may lie close to it, and an alarm voids the sample."""
_GUESSED_MULTIPLES = (1.5, 2, 3, 5)


class DriftAlarm:
    """For each guess at the new error rate, it sums the evidence that the rate has risen since any earlier row."""

    def __init__(self, max_error: float) -> None:
        guesses = [min(multiple * max_error, (1 + max_error) / 2) for multiple in _GUESSED_MULTIPLES]
        self._factors = {
            True: [guess / max_error for guess in guesses],
            False: [(1 - guess) / (1 - max_error) for guess in guesses],
        }
        self._sums = [0.0] * len(guesses)
        self.has_sounded = False

    def add(self, disagreed: bool) -> None:
        """Count an audited request. It has `disagreed` only if the small model answered it."""
        if not self.has_sounded:
            self._sums = [
                (each + 1) * factor for each, factor in zip(self._sums, self._factors[disagreed], strict=True)
            ]
            self.has_sounded = statistics.fmean(self._sums) >= ROWS_BETWEEN_FALSE_ALARMS
