"""What a training process is given, and how it reports back, whether it is this process or one of several."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tunelathe.errors import TunelatheError
from tunelathe.progress import OnProgress
from tunelathe.recipe.train import Train
from tunelathe.work.base import Answers
from tunelathe.work.kinds import Rewards


class Job(BaseModel):
    settings: Train
    refits: bool = False
    rewards: Rewards | None = None
    inputs: dict[str, Path]
    scratch: Path
    output: Path
    resume: Path | None = None
    shrinks: int = 0
    """How often the micro-batch has had to shrink for want of memory."""


@dataclass(frozen=True)
class Hooks:
    progress: OnProgress
    checkpoint: Callable[[int, Path], None]
    """Takes a step's finished folder away."""
    should_stop: Callable[[], bool]
    answers: Answers = field(default_factory=dict[str, dict[str, Any]])
    """What a judge has answered."""


class StoppedError(Exception):
    """Training was asked to stop, and has saved a checkpoint."""


class ShrinkError(Exception):
    """One of several processes ran out of memory, so all must start again with smaller micro-batches."""


class NonFiniteError(TunelatheError):
    def __init__(self, step: int, examples: list[int]) -> None:
        super().__init__(f"The loss or its gradient is not finite at step {step}.")
        self.step, self.examples = step, examples
