"""A node of the graph: some work, the outputs that it reads, and where it runs."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tunelathe.site.machine import Place
from tunelathe.work.base import Stage, Work


class Output(NamedTuple):
    step: str
    name: str


BASE = Output("base", "weights")
TUNED = Output("model", "model")
TRAINING_ROWS = Output("tokens", "train")
TOKENIZER = Output("tokens", "tokenizer")
HELD_OUT = {"eval": Output("tokens", "eval"), "tokenizer": TOKENIZER}


@dataclass(frozen=True)
class Step:
    name: str
    work: Work
    reads: dict[str, Output] = field(default_factory=dict)
    place: Place = field(default_factory=Place)
    engine: str | None = None
    """The engine that it belongs to. If it fails, only that engine is lost."""

    aids: dict[str, Output] = field(default_factory=dict)
    """Other outputs of the steps that it reads, which it needs only to word error messages."""

    given: dict[str, str] = field(default_factory=dict)
    """Inputs that no step of this run makes, by their digests."""

    optional: bool = False
    """Whether the run can do without it."""

    @property
    def stage(self) -> Stage:
        return self.work.stage
