"""What a step learns from when it has rewards: replies that it samples itself."""

import contextlib
import math
import pkgutil
from collections.abc import Iterator

from torch import Tensor

from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.train.grpo.loss import Loss
from tunelathe.train.grpo.rollouts import Rollouts, require_signal
from tunelathe.train.job import Hooks, Job
from tunelathe.train.learner import AnswerLearner
from tunelathe.train.passes import Passes
from tunelathe.train.rows import Rows
from tunelathe.train.state import State
from tunelathe.work.base import Context

_MOST_SAMPLES = 10


class RewardLearner(AnswerLearner):
    _rollouts: Rollouts

    def __init__(self, job: Job, passes: Passes, state: State, splits: dict[str, Rows]) -> None:
        super().__init__(job, passes, state, splits)
        self._loss = Loss(passes, state.parameters, job.settings.beta)

    @contextlib.contextmanager
    def opened(self, hooks: Hooks) -> Iterator[None]:
        job = self._job
        assert job.rewards
        scratch = job.scratch / f"rewards-{self._passes.world.rank}"
        scratch.mkdir(exist_ok=True)
        open_rewards = pkgutil.resolve_name(job.rewards.function)
        with open_rewards(job.rewards, job.inputs, Context(scratch, answers=hooks.answers)) as rewarder:
            self._rollouts = Rollouts(job, self._passes, ChatTokenizer(job.inputs["tokenizer"]), rewarder)
            yield

    def gradient(self, numbers: list[int], steps: int) -> tuple[Tensor, int]:
        history = self._state.history
        groups = self._rollouts.groups(numbers, history.step)
        share = self._loss.gradient(groups)
        history.rewards.append(self._rollouts.figures(groups))
        require_signal(history.rewards, steps)
        if history.step % math.ceil(steps / _MOST_SAMPLES) == 0 or history.step == steps - 1:
            history.samples.append({"step": history.step + 1} | self._rollouts.sample(numbers[0], groups[0]))
        return share, sum(len(group.prompt_ids) + len(reply) for group in groups for reply in group.replies)

    def evaluate(self) -> dict[str, float]:
        return self._rollouts.evaluate()

    @property
    def latest(self) -> dict[str, float]:
        figures = self._state.history.rewards[-1]
        return {name: figures[name] for name in ("reward", "length") if figures[name] is not None}
