"""Which of an engine's processes are taken to hang."""

import sys

import pytest

from tests.support.serving import eventually
from tunelathe.inference import watchdog
from tunelathe.inference.watchdog import Watchdog
from tunelathe.process import Program


def ticks(dog, count):
    return [dog.tick() for _ in range(count)]


def test_a_process_that_owes_a_reply_and_does_nothing_is_killed():
    with Program(["sleep", "60"]) as program:
        dog = Watchdog(program)
        assert not any(ticks(dog, 2 * watchdog.STILL_TICKS))
        with dog.waiting():
            assert ticks(dog, watchdog.STILL_TICKS) == [False] * (watchdog.STILL_TICKS - 1) + [True]
        eventually(lambda: not program.running)


@pytest.mark.parametrize("sign", ["processor", "health"])
def test_one_that_shows_life_is_killed_only_at_the_limit_for_a_reply(monkeypatch, sign):
    monkeypatch.setattr(watchdog, "REPLY_SECONDS", 30)
    if sign == "processor":
        seconds = iter(range(1, sys.maxsize))
        monkeypatch.setattr("psutil.Process.cpu_times", lambda _: (next(seconds), 0))
    with Program(["sleep", "60"]) as program:
        dog = Watchdog(program, lambda: sign == "health")
        with dog.waiting():
            assert not any(ticks(dog, 29))
            dog.heard()
            assert ticks(dog, 30) == [False] * 29 + [True]
