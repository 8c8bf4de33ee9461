"""What a kind of model provides. Importing a kind loads nothing heavy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from tunelathe.recipe.engines import AnyEngine
from tunelathe.recipe.model import Recipe
from tunelathe.site.machine import Place
from tunelathe.work.base import Context, Inputs, Result, Work
from tunelathe.work.kinds import Toolchain
from tunelathe.work.step import Output, Role, Step, StepId, Subject

if TYPE_CHECKING:
    from transformers import PreTrainedModel

ScoreReplies = Callable[[Step], list[Step]]
"""Gives a step that writes replies, and the steps that score them."""


@dataclass(frozen=True)
class ModelToScore:
    """A model or an engine, with the held-out rows: what a step reads of them, and where it runs."""

    subject: Subject
    reads: dict[str, Output]
    place: Place
    engine: AnyEngine | None = None
    toolchain: Toolchain | None = None
    given: dict[str, str] = field(default_factory=dict)
    """The folders of a version in the registry."""
    retokenize: bool = False
    """Whether the rows were tokenized for another tokenizer than its own."""

    def step(self, role: Role, work: Work) -> Step:
        """A version's steps are optional, since it may no longer load."""
        variant = ("engine" if self.engine else "weights") if self.given else ""
        step_id = StepId(self.subject, role, variant)
        return Step(step_id, work, self.reads, self.place, given=self.given, optional=bool(self.given))


class ModelKind(ABC):
    name: ClassVar[str]
    judged_role: ClassVar[Role]
    """The role of the step whose predictions the gate compares."""
    accuracy_metric: ClassVar[str]
    """What the share of held-out pairs that it ranks rightly is called."""
    has_engines: ClassVar[bool]
    refusal: ClassVar[str | None] = None
    """Why it cannot be asked for a reply, if it cannot."""

    @abstractmethod
    def is_trained_by(self, objective: str) -> bool: ...

    @abstractmethod
    def has_config(self, config: Mapping[str, Any]) -> bool: ...

    @abstractmethod
    def check(self, recipe: Recipe) -> list[str]:
        """The recipe's engines and rules that do not fit this kind."""

    def check_model(self, config: Mapping[str, Any]) -> list[str]:
        """Why a base model cannot become one of this kind."""
        return []

    @abstractmethod
    def metrics(self, recipe: Recipe) -> list[str]:
        """The metrics that replies are scored by."""

    @abstractmethod
    def gate_metric(self, recipe: Recipe) -> str: ...

    @abstractmethod
    def writes_replies(self, objective: str) -> bool:
        """Whether a model trained so is scored by the replies that it writes."""

    @abstractmethod
    def scoring(self, recipe: Recipe, model: ModelToScore, score: ScoreReplies) -> list[Step]:
        """The steps that score a model, an engine or an incumbent. There are none for one that cannot be scored."""

    @abstractmethod
    def merge(self, inputs: Inputs, context: Context) -> Result:
        """Turn what training left into a Hugging Face folder."""

    @abstractmethod
    def load(self, folder: Path) -> "PreTrainedModel": ...

    @abstractmethod
    def validation_loss(self, measured: Result) -> float | None:
        """The loss that a search chooses by, from what measuring the likelihood gave."""

    def complete_adapter(self, folder: Path) -> None:  # noqa: B027 - most kinds add nothing
        """Put into an exported adapter whatever else training changed."""
