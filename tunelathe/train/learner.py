"""What a step learns from: the rows' own answers. grpo/learner.py puts rewarded replies in their place."""

import contextlib

from torch import Tensor

from tunelathe.train.batching import in_batches
from tunelathe.train.job import Hooks, Job
from tunelathe.train.passes import Passes
from tunelathe.train.rows import Rows
from tunelathe.train.state import State


class AnswerLearner:
    def __init__(self, job: Job, passes: Passes, state: State, splits: dict[str, Rows]) -> None:
        self._job = job
        self._passes = passes
        self._state = state
        self._splits = splits

    def opened(self, hooks: Hooks) -> contextlib.AbstractContextManager[None]:
        """Hold whatever its steps need."""
        return contextlib.nullcontext()

    def gradient(self, numbers: list[int], steps: int) -> tuple[Tensor, int]:
        """Add one step's gradient. Returns this process's share of its loss, and how many tokens the step has."""
        rows = self._splits["train"]
        return self._passes.gradient(rows, numbers), rows.tokens(numbers)

    def evaluate(self) -> dict[str, float]:
        rows = self._splits["eval"]
        return self._passes.evaluate(rows, in_batches(len(rows), self._job.settings.batch_size))

    @property
    def latest(self) -> dict[str, float]:
        """What to show of the last step."""
        return {"loss": self._state.history.losses[-1]}
