"""A node of the graph: what it is about, its work, the outputs that it reads, and where it runs.

Code finds a step by its subject and its role. Its name is a label for people, made only here.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tunelathe.site.machine import Place
from tunelathe.work.base import Stage, Work

Role = Literal[
    "files", "rows", "labels", "split", "tokens", "weights", "adapter", "checkpoint", "engine",
    "replies", "grades", "scores", "likelihood", "fidelity", "speed", "baseline", "review", "choice", "certify",
    "verdict",
]  # fmt: skip


@dataclass(frozen=True)
class Subject:
    kind: Literal["run", "data", "base", "candidate", "engine", "version", "respondent"]
    name: str


RUN = Subject("run", "run")
DATA = Subject("data", "data")
BASE = Subject("base", "base")
TUNED = Subject("candidate", "tuned")
CALIBRATION = Subject("data", "calibration")
SEARCH = Subject("run", "search")
TEACHER = Subject("respondent", "teacher")


@dataclass(frozen=True)
class StepId:
    subject: Subject
    role: Role
    variant: str = ""
    """Tells apart steps that are otherwise alike: a version's `engine` or `weights`, other rows, another machine."""

    @property
    def name(self) -> str:
        subject = self.subject
        role = "quality" if self.role == "scores" else self.role
        if self in SHORT_NAMES or role == "engine":
            return SHORT_NAMES.get(self, subject.name)
        if subject.kind == "version":
            return f"v{subject.name}:{self.variant}:{role}"
        return f"{subject.name}:{role}" + (self.variant and f"-{self.variant}")


class Output(NamedTuple):
    step: StepId
    name: str


FETCH_DATA = StepId(DATA, "files")
FETCH_BASE = StepId(BASE, "weights")
SPLIT = StepId(DATA, "split")
TOKENIZE = StepId(DATA, "tokens")
FINETUNE = StepId(TUNED, "adapter")
MERGE = StepId(TUNED, "weights")
BASELINE = StepId(DATA, "baseline")
REVIEW = StepId(DATA, "review")
GATE = StepId(RUN, "verdict")
CHOICE = StepId(SEARCH, "choice")
FIRST_CHOICE = StepId(SEARCH, "choice", "of-rate")
SHORT_NAMES = {
    FETCH_DATA: "data",
    FETCH_BASE: "base",
    SPLIT: "rows",
    TOKENIZE: "tokens",
    FINETUNE: "adapter",
    MERGE: "model",
    GATE: "gate",
}

DATA_FILES = Output(FETCH_DATA, "files")
BASE_WEIGHTS = Output(FETCH_BASE, "weights")
TUNED_WEIGHTS = Output(MERGE, "model")
SPLIT_ROWS = Output(SPLIT, "rows")
TRAINING_ROWS = Output(TOKENIZE, "train")
EVAL_ROWS = Output(TOKENIZE, "eval")
TOKENIZER = Output(TOKENIZE, "tokenizer")
DATA_REPORT = Output(TOKENIZE, "report")
DEFAULTS = Output(TOKENIZE, "defaults")
CONSTRAINT = Output(TOKENIZE, "constraint")
HELD_OUT = {"eval": EVAL_ROWS, "tokenizer": TOKENIZER}
ABOUT_HELD_OUT = {name: Output(TOKENIZE, name) for name in ("columns", "labels", "origins")}
"""What scoring reads beside the replies."""


def built_engine(title: str) -> Output:
    return Output(StepId(Subject("engine", title), "engine"), "engine")


@dataclass(frozen=True)
class Step:
    id: StepId
    work: Work
    reads: dict[str, Output] = field(default_factory=dict)
    place: Place = field(default_factory=Place)
    diagnostics: dict[str, Output] = field(default_factory=dict)
    """Other outputs of the steps that it reads, which it needs only to word error messages."""
    given: dict[str, str] = field(default_factory=dict)
    """Inputs that no step of this run makes, by their digests."""
    after: frozenset[StepId] = frozenset()
    """The choices that decide what this step is. They enter no key, so a winner's steps are those of a plain run."""
    in_stage: Stage | None = None
    """Its stage, where that is not the usual one for its work."""
    optional: bool = False
    """Whether the run can do without it."""

    @property
    def name(self) -> str:
        return self.id.name

    @property
    def stage(self) -> Stage:
        return self.in_stage or self.work.stage

    @property
    def sources(self) -> set[StepId]:
        return {output.step for output in self.reads.values()} | self.after

    @property
    def chooses(self) -> bool:
        """Whether it picks one of its sources, and so does without those that failed."""
        return self.id.role == "choice"
