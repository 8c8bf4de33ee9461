"""The drift alarm, on seeded streams of audits."""

import random
import statistics

import pytest

from tunelathe.metrics.drift import DriftAlarm


def rows_until_alarm(max_error, rates, seed):
    """`rates` has each audit's chance of a disagreement."""
    generator = random.Random(seed)
    alarm = DriftAlarm(max_error)
    for number, rate in enumerate(rates, 1):
        alarm.add(generator.random() < rate)
        if alarm.has_sounded:
            return number
    return None


def test_a_change_is_noticed_soon_however_long_all_was_well():
    delays = [rows_until_alarm(0.02, [0.01] * 3000 + [0.15] * 1000, seed) - 3000 for seed in range(30)]
    assert min(delays) > 0
    assert statistics.median(delays) < 80


def test_half_the_budget_raises_none():
    assert {rows_until_alarm(0.02, [0.01] * 5000, seed) for seed in range(30)} == {None}


@pytest.mark.parametrize("max_error", [0.001, 0.3, 0.9])
def test_any_budget_can_be_shown_to_be_broken(max_error):
    assert rows_until_alarm(max_error, [1] * 300, 0)
    assert rows_until_alarm(max_error, [0] * 300, 0) is None
